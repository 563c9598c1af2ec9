"""Schedule traces as plain JSON, and back."""

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.cuda.pipelines.writer import pipelined
from tunefleet.compiler.ir import block_names
from tunefleet.compiler.patches import (
    byte_dot,
    cuda_intrinsics,
    gelu,
    intrinsics_package,
    parallel_loops,
    prefetching,
    repeated_rows,
    trace_json,
    word_dot,
    zero_terms,
)
from tunefleet.core.traces import TraceJson


def encode(trace: s_tir.Trace) -> TraceJson:
    return trace_json.as_json(trace)


def replay(module: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    for instruction in trace[0]:
        if instruction[0] == "Tensorize":
            load_intrinsic(str(instruction[2][0]))
    schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
    s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule


def scheduled(module: tvm.IRModule, trace: TraceJson) -> tvm.IRModule:
    """What is compiled for a trace."""
    module = byte_dot.accumulating(word_dot.tensorize_marked(replay(module, trace).mod))
    module = zero_terms.skipping(prefetching.with_prefetches(parallel_loops.spread(module)))
    return pipelined(gelu.spelt_out(repeated_rows.without_tests(module)))


def for_main(trace: TraceJson) -> TraceJson:
    """A stored function is called `main`, whatever it was called when it was scheduled."""
    instructions = [
        [kind, inputs, [*attributes[:1], "main"] if kind == "GetSBlock" else attributes, outputs]
        for kind, inputs, attributes, outputs in trace[0]
    ]
    return [instructions, trace[1]]


def rename_blocks(trace: TraceJson, written_for: tvm.IRModule, stored: tvm.IRModule) -> TraceJson:
    """Move a trace to a structurally equal module whose blocks and buffers have other names.

    From the first instruction that does not replay, the trace is left as it is: it will fail
    as a trial of its own.
    """
    instructions, decisions = trace
    renamed = [list(instruction) for instruction in instructions]
    for position, (kind, _, attributes, _) in enumerate(instructions):
        if kind != "GetSBlock":
            continue
        earlier = [decision for decision in decisions if decision[0] < position]
        try:
            theirs = block_names(replay(written_for, [instructions[:position], earlier]).mod)
            ours = block_names(replay(stored, [renamed[:position], earlier]).mod)
            renamed[position][2] = [ours[theirs.index(attributes[0])], "main"]
        except Exception:
            break
    return [renamed, decisions]


def register_intrinsic(
    name: str, description: tirx.PrimFunc, implementation: tirx.PrimFunc
) -> None:
    s_tir.TensorIntrin.register(name, description, implementation, override=True)


def load_intrinsic(name: str) -> None:
    if s_tir.TensorIntrin.get(name, allow_missing=True) is not None:
        return
    if "mma" in name:
        cuda_intrinsics.load(name)
    intrinsics_package.load_for_cpus(name)
