"""TVM's own objects, as the JSON that a job carries."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, s_tir, te, tirx
from tvm.s_tir.meta_schedule import relax_integration

from tunefleet.compiler import traces
from tunefleet.compiler.patches import custom_types
from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput


def as_workloads(source: Any) -> list[dict[str, Any]]:
    items = list(source) if isinstance(source, list | tuple) else [source]
    if any(isinstance(item, s_tir.Schedule) for item in items):
        raise BadInput(
            "a Schedule does not keep the function that it started from; "
            "give both, as in submit(function, schedules=[...])"
        )
    if items and all(isinstance(item, te.Tensor) for item in items):
        function = te.create_prim_func(_with_placeholders(items))
        return [{"ir_json": custom_types.save_json(function), "name": str(items[-1].op.name)}]
    if isinstance(source, relax.Function) or _has_relax(source):
        return relax_kernels(source)
    if isinstance(source, tirx.PrimFunc | tvm.IRModule):
        return [{"ir_json": custom_types.save_json(source)}]
    raise BadInput(
        f"a {type(source).__name__} is no workload; give a PrimFunc, an IRModule, TE tensors, an "
        "ONNX model, a file's path, or an operator such as 'matmul:m=512,n=512,k=512'"
    )


def as_traces(schedules: Sequence[Any]) -> list[TraceJson]:
    found = [each.trace if isinstance(each, s_tir.Schedule) else each for each in schedules]
    if not all(isinstance(trace, s_tir.Trace) for trace in found):
        raise BadInput("`schedules` takes Schedules that keep a trace, or Traces")
    return [traces.for_main(traces.encode(trace)) for trace in found]


def relax_kernels(source: Any, params: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """Its weights stay here. One with no kernels yet is lowered as stock's `compile_relax` does."""
    module = source if isinstance(source, tvm.IRModule) else tvm.IRModule({"main": source})
    if params:
        module = relax.transform.BindParams("main", dict(params))(module)
    if not (tasks := relax_integration.extract_tasks(module, "llvm")):
        passes = ("LegalizeOps", "AnnotateTIROpPattern", "FoldConstant", "FuseOps", "FuseTIR")
        lowering = tvm.transform.Sequential([getattr(relax.transform, name)() for name in passes])
        with tvm.transform.PassContext(opt_level=3):
            tasks = relax_integration.extract_tasks(lowering(module), "llvm")
    if not tasks:
        raise BadInput("the Relax module calls no kernel, so there is nothing to tune")
    return [
        {
            "ir_json": custom_types.save_json(task.dispatched[0]),
            "name": str(task.task_name)[:200],
            "weight": int(task.weight),
        }
        for task in tasks
    ]


def _has_relax(source: Any) -> bool:
    functions = source.functions.values() if isinstance(source, tvm.IRModule) else ()
    return any(isinstance(function, relax.Function) for function in functions)


def _with_placeholders(tensors: list[te.Tensor]) -> list[te.Tensor]:
    """Given only results, the inputs come first, in the order of their names."""
    if any(isinstance(tensor.op, te.PlaceholderOp) for tensor in tensors):
        return tensors
    found: list[te.Tensor] = []
    seen: set[Any] = set()

    def visit(tensor: te.Tensor) -> None:
        if tensor.op not in seen:
            seen.add(tensor.op)
            found.extend([tensor] if isinstance(tensor.op, te.PlaceholderOp) else [])
            for read in tensor.op.input_tensors:
                visit(read)

    for tensor in tensors:
        visit(tensor)
    return [*sorted(found, key=lambda tensor: str(tensor.op.name)), *tensors]
