"""The tasks that an export's records came from. A stock database knows only their functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.imports.first_release import recover_conditions
from tunefleet.core import tensors
from tunefleet.core.conditions import Conditions
from tunefleet.core.signatures import Signature
from tunefleet.errors import BadInput
from tunefleet.formats.result_files import RESULT, ExportedTask, Kernel, Result
from tunefleet.formats.stock_files import StockRecord


@dataclass(frozen=True)
class Origin:
    name: str
    kernel: Kernel
    task: ExportedTask
    conditions: Conditions


def origins_of(
    result: Result, samples: Mapping[str, bytes], warnings: list[str]
) -> list[list[Origin]]:
    """For each of the database's workloads, in its order."""
    tasks = {task.name: task for task in result.tasks}
    kernels = {kernel.name: kernel for kernel in result.kernels if kernel.name in tasks}
    stated = {name: [k.conditions] for name, k in kernels.items() if k.conditions is not None}
    if len(stated) < len(kernels):
        stated = recover_conditions(result, samples, warnings)
    by_workload: dict[int, list[Origin]] = {}
    for name, kernel in kernels.items():
        origins = by_workload.setdefault(tasks[name].workload, [])
        # A job may link one task under two names.
        if all(origin.task.id != tasks[name].id for origin in origins):
            first, *others = stated[name]
            origins.append(Origin(name, kernel, tasks[name], first))
            origins += [Origin(f"{name[:100]}_cold", kernel, tasks[name], c) for c in others]
    return list(by_workload.values())


def records_of(
    origins: Sequence[Origin], records: Sequence[StockRecord]
) -> dict[str, Sequence[StockRecord]]:
    """By task id. Each task's records follow those of the last, and begin with its best time."""
    tasks = list({origin.task.id: origin.task for origin in origins}.values())
    starts = [0]
    for task in tasks[1:]:
        best_s = task.best_latency_s or math.nan
        later = range(starts[-1] + 1, len(records))
        found = [n for n in later if math.isclose(records[n].latency_s or 0, best_s, rel_tol=1e-6)]
        if not found:
            # Any trace of the workload is a fair trial for any of its tasks.
            return {task.id: records for task in tasks}
        starts.append(found[0])
    ends = [*starts[1:], len(records)]
    return {task.id: records[a:b] for task, a, b in zip(tasks, starts, ends, strict=True)}


def is_for(origin: Origin, signature: Signature) -> bool:
    stated = [(argument.shape, argument.dtype) for argument in origin.kernel.arguments]
    return stated == [(argument.shape, argument.dtype) for argument in signature.arguments]


def usable_here(
    origin: Origin, signature: Signature, samples: Mapping[str, bytes], warnings: list[str]
) -> Origin:
    """Without the conditions that need a file which was not given. Refuses impossible ones."""
    name, conditions = origin.name, origin.conditions
    pairs = zip(signature.arguments, origin.kernel.arguments, strict=True)
    arguments = tuple(ours.model_copy(update={"name": theirs.name}) for ours, theirs in pairs)
    signature = signature.model_copy(update={"arguments": arguments})
    _check(conditions, signature, f"{RESULT}, kernel '{name}'")
    changes: dict[str, object] = {"inputs_blob": None, "sample_names": {}}
    if (key := conditions.inputs_blob) is not None and key in samples:
        arrays = tensors.read_samples(samples[key], name)
        if matched := tensors.match_samples(signature, arrays, name):
            changes = {"sample_names": matched}
    elif key is not None:
        warnings.append(
            f"{name} was tuned on sample inputs, and is imported without them, so a job that "
            "has them will not reuse its records; import it again with that very file as --inputs"
        )
    for field, known in (("generator", supplied.inputs), ("reference", supplied.references)):
        if (wanted := getattr(conditions, field)) is not None and wanted not in known:
            changes[field] = None
            warnings.append(
                f"{name} was tuned with a plugin's {field} for '{wanted}', and is imported "
                "without it; import it again with that --plugin"
            )
    if "reference" in changes:
        changes["params"] = {}
    return replace(origin, conditions=conditions.model_copy(update=changes))


def _check(conditions: Conditions, signature: Signature, label: str) -> None:
    arguments = dict(enumerate(signature.arguments))
    inputs = {position for position, argument in arguments.items() if argument.role == "input"}
    rise = all(-math.inf < low < high < math.inf for low, high in conditions.ranges.values())
    fit = set(conditions.constants) <= inputs and conditions.ranges.keys() <= arguments.keys()
    if not (rise and fit):
        raise BadInput(
            f"{label}: its constants or ranges do not fit its function; "
            "export the job again. Nothing was imported"
        )
    ranges = {arguments[position].name: each for position, each in conditions.ranges.items()}
    tensors.match_ranges(signature, ranges, label)
