"""A distributed tuning cluster for Apache TVM."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunefleet.client.client import Client
    from tunefleet.client.database import Database
    from tunefleet.client.drop_ins import tune_relax, tune_tir
    from tunefleet.client.job import Job
    from tunefleet.client.workloads import Workload
    from tunefleet.errors import TunefleetError
    from tunefleet.plugins import Datatype, Operator, Plugin

__version__ = "0.1.0"
__all__ = [
    "Client",
    "Database",
    "Datatype",
    "Job",
    "Operator",
    "Plugin",
    "TunefleetError",
    "Workload",
    "tune_relax",
    "tune_tir",
]

_HOMES = {
    "Client": "client.client",
    "Database": "client.database",
    "Job": "client.job",
    "TunefleetError": "errors",
    "Workload": "client.workloads",
    **dict.fromkeys(("tune_relax", "tune_tir"), "client.drop_ins"),
    **dict.fromkeys(("Datatype", "Operator", "Plugin"), "plugins"),
}


def __getattr__(name: str) -> object:
    """On first use, so that `import tunefleet` does not import TVM."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tunefleet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tunefleet.{_HOMES[name]}"), name)
