"""Lets the rows that pad a tile repeat the last real one, since their sums are thrown away.

Upstream, `pad_einsum` makes them zero, which takes a copy or a test at every step. A trace only
marks the block, so stock TVM makes those tests and gets the same result.
"""

from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all, rewritten, substituted

_MARK = "tunefleet_repeated_rows"


def mark(schedule: s_tir.Schedule, block: Any, real_extents: dict[int, int]) -> None:
    """The extents that these axes had before they were padded."""
    schedule.annotate(block, _MARK, [number for pair in real_extents.items() for number in pair])


def without_tests(module: tvm.IRModule) -> tvm.IRModule:
    function = module["main"]
    if not any(_MARK in block.annotations for block in find_all(function.body, s_tir.SBlock)):
        return module
    return rewritten(module, s_tir.SBlock, _repeating)


def _repeating(block: Any) -> Any:
    if _MARK not in block.annotations:
        return block
    numbers = [*map(int, block.annotations[_MARK])]
    extents = {block.iter_vars[a].var: n for a, n in zip(numbers[::2], numbers[1::2], strict=True)}
    body = tvm_ffi.structural_map(block.body, (tvm.ir.Call, partial(_clamped, extents)))
    regions = block.iter_vars, block.reads, block.writes
    return s_tir.SBlock(*regions, block.name_hint, body, block.init)


def _clamped(extents: dict[Any, int], call: Any) -> Any:
    """`A[i, k] if i < n else 0` becomes `A[min(i, n - 1), k]`."""
    if getattr(call.op, "name", "") != "prim.if_then_else":
        return call
    tested = find_all(call.args[0], tirx.Var)
    if not all(axis in extents for axis in tested):
        return call
    return substituted(call.args[1], {axis: tirx.min(axis, extents[axis] - 1) for axis in tested})
