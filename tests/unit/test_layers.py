"""Imports run one way, and TVM stays out of the services' own processes."""

import subprocess
import sys

import pytest

SERVICES = ("tunefleet_db", "tunefleet_scheduler", "tunefleet_workers")


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("tunefleet.cli.main", ("tvm", "numpy", "celery", *SERVICES)),
        ("tunefleet; tunefleet.Client, tunefleet.Plugin", ("tvm", "numpy", "celery", *SERVICES)),
        ("tunefleet_db.results, tunefleet_db.jobs", ("tvm", *SERVICES[1:])),
        (
            "tunefleet_scheduler.api.__main__, tunefleet_scheduler.loop, "
            "tunefleet_scheduler.monitor",
            ("tvm", "xgboost", SERVICES[2]),
        ),
        (
            "tunefleet_workers.build.__main__, tunefleet_workers.measure.__main__",
            ("tvm", SERVICES[1]),
        ),
    ],
)
def test_a_layer_imports_nothing_above_it(module, forbidden):
    code = f"import sys, {module}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not set(loaded) & set(forbidden)
