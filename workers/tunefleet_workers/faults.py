"""Turns a child's fault into a trial's outcome and error text, and logs outcomes."""

import logging
import socket
from collections.abc import Callable

from tunefleet.core.measurements import Outcome
from tunefleet.errors import PluginFailed
from tunefleet.host import memory
from tunefleet.protocol.children import Fault
from tunefleet.service import logs

log = logging.getLogger(__name__)


def while_building(fault: Fault, limit_s: float) -> tuple[Outcome, str]:
    outcome: Outcome = "build_timeout" if fault.kind == "timeout" else "build_error"
    return outcome, _explain(fault, "building", limit_s, "build")


def while_running(fault: Fault, limit_s: float) -> tuple[Outcome, str]:
    outcome: Outcome = "run_timeout" if fault.kind == "timeout" else "run_error"
    return outcome, _explain(fault, "running", limit_s, "run")


def of_plugins(check: Callable[[], object], stage: str) -> str | None:
    try:
        check()
    except (PluginFailed, Fault) as error:
        return f"on the {stage} worker of {socket.gethostname()}, {error}"
    return None


def log_outcome(trial_id: int, outcome: Outcome, error: str | None) -> None:
    if log.isEnabledFor(level := logging.DEBUG if outcome == "ok" else logging.INFO):
        with logs.about(trial=trial_id, outcome=outcome):
            log.log(level, "%s", error or "verified")


def _explain(fault: Fault, activity: str, limit_s: float, prefix: str) -> str:
    if fault.kind == "timeout":
        return (
            f"timed out while {activity}, after {limit_s:g} s; "
            f"raise {prefix}_timeout_s to allow longer"
        )
    if fault.kind == "memory":
        setting = f"TUNEFLEET_{prefix.upper()}_MEMORY_MB"
        setting += ", and its container's limit," * (memory.room_for_children() is not None)
        return f"{fault} while {activity}; raise the worker's {setting} to allow more"
    return f"while {activity}: {fault}"
