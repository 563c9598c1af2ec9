"""Works out the conditions of the first release's exports, which state only the constants."""

import math
from collections.abc import Mapping

from tunefleet.compiler.workloads import parse_workload
from tunefleet.core import dtypes
from tunefleet.core.conditions import Conditions
from tunefleet.errors import TunefleetError
from tunefleet.formats.result_files import Kernel, Result
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.steps import ParsedFunction, ParseRequest
from tunefleet.protocol.validation import parse

_NEVER_COLD_BYTES = 256 << 10
"""That release timed larger weights from cold caches, if their whole model was large too."""


def recover_conditions(
    result: Result, samples: Mapping[str, bytes], warnings: list[str]
) -> dict[str, list[Conditions]]:
    """By kernel. There are two where its weights may have been warm or cold."""
    reread: dict[str, Conditions] = {}
    others = [workload for workload in result.spec.workloads if "onnx" not in workload]
    if any(result.plugins or w.keys() & {"inputs", "input_ranges"} for w in others):
        try:
            reread = _read_again(result, samples)
        except (TunefleetError, ValueError) as error:
            warnings.append(
                "this export does not state its kernels' ranges, sample inputs or references, "
                f"and they are left out, since its job could not be read again: {error}"
            )
    found = {}
    for kernel in result.kernels:
        found[kernel.name] = (
            [reread[kernel.name]] if kernel.name in reread else _guess(result, kernel)
        )
    if doubled := sum(len(each) > 1 for each in found.values()):
        warnings.append(
            f"this export does not state whether the weights of {doubled} of its kernels were "
            "timed from cold caches, so each is imported both ways; the second is named *_cold"
        )
    return found


def _guess(result: Result, kernel: Kernel) -> list[Conditions]:
    weights = {n: a for n, a in enumerate(kernel.arguments) if a.name in kernel.constants}
    warm = Conditions(constants=tuple(weights), flush_cache=result.spec.flush_cache)
    plain = (a for a in weights.values() if a.dtype in dtypes.SUPPORTED)
    size = sum(math.prod(a.shape) * dtypes.item_size(a.dtype) for a in plain)
    if result.model is None or size <= _NEVER_COLD_BYTES:
        return [warm]
    return [warm, warm.model_copy(update={"cold_constants": True})]


def _read_again(result: Result, samples: Mapping[str, bytes]) -> dict[str, Conditions]:
    """By task, for all but a model's. A job's tasks are in the order of its workloads."""
    workloads = [parse(WorkloadSpec, fields) for fields in result.spec.workloads]
    functions = [[] if w.onnx else _functions_of(w, samples) for w in workloads]
    in_model = len(result.tasks) - sum(map(len, functions))
    if in_model < 0 or (in_model and result.model is None):
        raise ValueError("its workloads now give other tasks; give the same --plugin files")
    found, start = {}, 0
    for workload, own in zip(workloads, functions, strict=True):
        leaders: dict[str, int] = {}
        for function, task in zip(own, result.tasks[start:], strict=False):
            conditions = function.conditions(workload.inputs_id, result.spec.flush_cache)
            # Without the file, there is no telling which functions took samples from it.
            changes: dict[str, object] = {"inputs_blob": workload.inputs_id}
            if function.rivals in leaders and function.reference is None:
                changes["rival_of"] = leaders[function.rivals]
            elif function.rivals is not None:
                leaders[function.rivals] = task.workload
            found[task.name] = conditions.model_copy(update=changes)
        start += in_model if workload.onnx else len(own)
    return found


def _functions_of(workload: WorkloadSpec, samples: Mapping[str, bytes]) -> list[ParsedFunction]:
    label = workload.filename or workload.name or workload.op or "its workload"
    request = ParseRequest(workload, label, samples.get(workload.inputs_id or ""))
    return parse_workload(request).functions
