"""Whether the turns of a loop can run in any order, whatever is inside it."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all, substituted

_PURE = 1
"""The highest of TVM's `CallEffectKind` that neither reads nor changes any state."""
_PLAIN = (
    *(tirx.For, tirx.While, tirx.IfThenElse, tirx.SeqStmt, tirx.Bind, tirx.BufferStore),
    *(tirx.AllocBuffer, tirx.Evaluate, s_tir.SBlock, s_tir.SBlockRealize),
)


def has_independent_turns(loop: Any) -> bool:
    """Each turn must have its own slice of every buffer that is written and outlives the turn."""
    blocks, calls = find_all(loop, s_tir.SBlock), find_all(loop, tvm.ir.Call)
    if (
        not all(isinstance(statement, _PLAIN) for statement in find_all(loop, tirx.Stmt))
        or any(block.match_buffers for block in blocks)
        or any(inner.kind == tirx.ForKind.PARALLEL for inner in find_all(loop, tirx.For))
        or not all(map(_is_pure, calls))
    ):
        return False
    private = {buffer for block in blocks for buffer in block.alloc_buffers}
    private |= {each.buffer for each in find_all(loop, tirx.AllocBuffer)}
    stores = [(each.buffer, each.indices) for each in find_all(loop, tirx.BufferStore)]
    loads = [(each.source, each.indices) for each in find_all(loop, tvm.ir.TensorLoad)]
    values: dict[Any, Any] = {}
    for realize in reversed(find_all(loop, s_tir.SBlockRealize)):
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
            values[axis.var] = substituted(value, values)

    def has_slices(buffer: Any) -> bool:
        places = [at for other, at in (*stores, *loads) if other.same_as(buffer)]
        return any(
            all(substituted(index, values).same_as(loop.loop_var) for index in dimension)
            for dimension in zip(*places, strict=True)
        )

    return all(map(has_slices, {buffer for buffer, _ in stores} - private))


def _is_pure(call: Any) -> bool:
    effect = call.op.get_attr("TCallEffectKind") if isinstance(call.op, tvm.ir.Op) else None
    return effect is not None and int(effect) <= _PURE
