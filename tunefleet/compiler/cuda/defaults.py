"""The schedule that a function has on a GPU before it is tuned: dlight's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from tunefleet.compiler.ir import block_names, find_all
from tunefleet.compiler.patches import cuda_intrinsics

_TOO_LITTLE_SHARED_MEMORY = "sm_75"
"""For dlight's one tensor-core tiling."""
_THREADS = 128


def is_bound(function: tirx.PrimFunc) -> bool:
    """Whether it already says which threads run it."""
    loops, attributes = (find_all(function.body, kind) for kind in (tirx.For, tirx.AttrStmt))
    return any(loop.thread_binding is not None for loop in loops) or any(
        attribute.attr_key == "thread_extent" for attribute in attributes
    )


def default_schedule(module: tvm.IRModule, target: dict[str, Any]) -> s_tir.Schedule:
    """From the first of dlight's rules that gives something which lowers."""
    if is_bound(module["main"]):
        return s_tir.Schedule(module)
    plain = _written(module["main"], False) - _written(module["main"], True)
    for schedule in _proposals(module["main"], target):
        # dlight inlines a block into a reduction of one step, and so into its first value too.
        if plain & _written(schedule.mod["main"], True):
            continue
        with suppress(Exception):
            require_lowering(schedule.mod, target)
            return schedule
    raise ValueError(
        "dlight has no GPU schedule for it; put each loop body in a T.sblock, "
        "or bind its loops to threads"
    )


def _proposals(function: tirx.PrimFunc, given: dict[str, Any]) -> Iterator[s_tir.Schedule]:
    # dlight cannot read `sm_90a`, and would leave its tensor cores idle.
    target = tvm.target.Target(given | {"arch": given["arch"].removesuffix("a")})
    if given["arch"] == _TOO_LITTLE_SHARED_MEMORY:
        function = function.with_attr("dlight.do_not_tensorize", True)
    cuda_intrinsics.prepare()
    gpu = dlight.gpu
    # In the order of TVM's own CUDA pipeline.
    for rule in (gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.GeneralReduction, gpu.Fallback):
        try:
            schedule = rule().apply(function, target, False)
        except Exception:
            continue
        if schedule is not None:
            yield schedule
    with suppress(Exception):
        schedule = _without_in_place_reads(function)
        found = gpu.Fallback().apply(schedule.mod["main"], target, False)
        found.trace.apply_to_schedule(schedule, remove_postproc=False)
        yield schedule
    with suppress(Exception):
        if is_bound((schedule := _block_by_block(function)).mod["main"]):
            yield schedule


def _written(function: tirx.PrimFunc, by_reductions: bool) -> set[str]:
    return {
        str(region.source.name)
        for block in find_all(function.body, s_tir.SBlock)
        if (block.init is not None) == by_reductions
        for region in block.writes
    }


def _block_by_block(function: tirx.PrimFunc) -> s_tir.Schedule:
    """A kernel for each, with a thread for each element that it writes."""
    schedule = s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        outermost = schedule.add_unit_loop((schedule.get_loops(block) or [block])[0])
        axes = zip(schedule.get_loops(block)[1:], schedule.get(block).iter_vars, strict=True)
        spatial = [loop for loop, axis in axes if axis.iter_type == axis.DataPar]
        blocks, threads = schedule.split(schedule.fuse(outermost, *spatial), [None, _THREADS])
        schedule.bind(blocks, "blockIdx.x")
        schedule.bind(threads, "threadIdx.x")
    return schedule


def _without_in_place_reads(function: tirx.PrimFunc) -> s_tir.Schedule:
    """TVM will not give threads to a block that reads its output, even element for element."""
    schedule = s_tir.Schedule(function)
    for name in block_names(schedule.mod):
        block = schedule.get(handle := schedule.get_sblock(name))
        own = [
            position
            for position, read in enumerate(block.reads)
            if any(tvm_ffi.structural_equal(read, write) for write in block.writes)
        ]
        if own:
            schedule.unsafe_hide_buffer_access(handle, "read", own)
    return schedule


def require_lowering(module: tvm.IRModule, target: dict[str, Any]) -> None:
    pipeline, _, _ = tirx.get_tir_pipeline("default")
    pipeline(tirx.transform.BindTarget(tvm.target.Target(target))(module))
