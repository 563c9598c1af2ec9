"""Names for a job's tasks: unique, and safe as file names."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from tunefleet.core.ranged_functions import USUAL_TWIN
from tunefleet.core.signatures import Signature
from tunefleet.protocol.operator_strings import write_operator
from tunefleet.protocol.spec import JobSpec, WorkloadSpec
from tunefleet.protocol.steps import ParsedFunction

_MAX_LENGTH, _LONGEST_JOB_NAME = 100, 180
_RESERVED = {"model", "model_session"}


def job_name(spec: JobSpec, names: Sequence[str], first: Signature) -> str:
    """After its model, or else its first task and that one's sizes."""
    for workload in spec.workloads:
        if workload.onnx is not None:
            return workload.name or workload.filename or "model"
    workload, name, more = spec.workloads[0], names[0], len(names) - 1
    if workload.op and not workload.name:
        sizes = {
            n: ",".join(map(str, v)) if isinstance(v, list) else v for n, v in workload.dims.items()
        }
        dtype = {"dtype": workload.dtype} if workload.dtype not in (None, "float32") else {}
        name = write_operator(workload.op, workload.params | sizes | dtype)
        more = len(spec.workloads) - 1
    elif not workload.name:
        name += " " + "x".join(map(str, first.arguments[0].shape))
    return name.strip()[:_LONGEST_JOB_NAME] + f" and {more} more" * bool(more)


def task_names(functions: Sequence[tuple[WorkloadSpec, ParsedFunction]]) -> list[str]:
    """The shortest names that tell the tasks apart."""
    short = [_safe(_short_name(workload, function, functions)) for workload, function in functions]
    repeats, taken, names = Counter(short), set(_RESERVED), []
    for name, (workload, function) in zip(short, functions, strict=True):
        is_unclear = repeats[name] > 1 and function.kernel != USUAL_TWIN
        stem = _safe(name + _details(workload, function)) if is_unclear else name
        unique, number = stem, 1
        # Case is ignored, as it is on the file systems of some clients.
        while unique.lower() in taken:
            number += 1
            unique = f"{stem}_{number}"
        taken.add(unique.lower())
        names.append(unique)
    return names


def _short_name(
    workload: WorkloadSpec,
    function: ParsedFunction,
    functions: Sequence[tuple[WorkloadSpec, ParsedFunction]],
) -> str:
    is_alone = all(other.name == function.name for of, other in functions if of is workload)
    if workload.name:
        return workload.name if is_alone else f"{workload.name}_{function.name}"
    if function.name == "main" and is_alone and workload.filename:
        return PurePath(workload.filename).stem
    return function.name


def _details(workload: WorkloadSpec, function: ParsedFunction) -> str:
    values = {} if workload.name else workload.params
    details = [f"_{name}{value}" for name, value in (function.dims | values).items()]
    if values and workload.dtype != "float32":
        details.append(f"_{workload.dtype}")
    return "".join(details)


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", name).strip("._-")[:_MAX_LENGTH] or "kernel"
