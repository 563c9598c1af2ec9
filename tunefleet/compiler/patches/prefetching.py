"""Fetches the next strip of packed weights while the present one is multiplied.

Upstream, no schedule instruction prefetches, and `tirx.prefetch` does not compile. A trace only
marks a loop, which stock TVM ignores.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all, rewritten, substituted
from tunefleet.compiler.patches import llvm_imports

CACHE_LINE = 64
_MARK = "tunefleet_next_strip"
_NAME = "tunefleet_prefetch"
INTO_L2 = (
    _NAME,
    llvm_imports.function(
        _NAME,
        "i32",
        {"start": "ptr", "bytes": "i64"},
        "%at = getelementptr i8, ptr %start, i64 %bytes "
        "call void @llvm.prefetch.p0(ptr %at, i32 0, i32 2, i32 1) "
        # Told that it reads memory, LLVM would store the sums at every step.
        "memory(inaccessiblemem: readwrite) ret i32 0",
    ),
)


def mark(schedule: s_tir.Schedule, loop: Any, stem: str, depth: int, step_bytes: int) -> None:
    """Each turn of the loop reads so many more bytes of the copy whose name has this stem.

    The loop is the last of `depth` that go once through a strip, from its start to its end.
    """
    schedule.annotate(loop, _MARK, [stem, depth, step_bytes])
    llvm_imports.carry(schedule, [INTO_L2[1]])


def with_prefetches(module: tvm.IRModule) -> tvm.IRModule:
    function = module["main"]
    nests = {nest[-1].loop_var: nest for nest in _marked_nests(function.body)}
    if not nests:
        return module

    def changed(loop: Any) -> Any:
        if (nest := nests.get(loop.loop_var)) is None:
            return loop
        body = tirx.stmt_seq(*_prefetches(nest), loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    return rewritten(module, tirx.For, changed)


def _marked_nests(root: Any) -> Iterator[list[Any]]:
    """Each marked loop, after those around it."""
    loops = find_all(root, tirx.For)
    for marked in (loop for loop in loops if _MARK in loop.annotations):
        yield [x for x in reversed(loops) if any(map(marked.same_as, find_all(x, tirx.For)))]


def _prefetches(nest: Sequence[Any]) -> Iterator[Any]:
    """Each pass over a strip fetches its share of the next, so that memory is never idle."""
    stem, *numbers = nest[-1].annotations[_MARK]
    (buffer, offset), (depth, step_bytes) = _first_read(nest[-1], str(stem)), map(int, numbers)
    outer, steps = [*nest[:-depth]], nest[-depth:]
    inner = {loop.loop_var: 0 * loop.loop_var for loop in (*steps, *find_all(nest[-1], tirx.For))}
    start = tvm.sym.Analyzer().simplify(substituted(offset, inner))
    used, passes = find_all(start, tirx.Var), list[Any]()
    while outer and (outer[-1].extent == 1 or not any(map(outer[-1].loop_var.same_as, used))):
        passes.insert(0, outer.pop())
    if not outer:
        return
    share = math.ceil(step_bytes / math.prod(int(loop.extent) for loop in passes))
    following = substituted(start, _following(outer)).astype("int64") * (buffer.dtype.bits // 8)
    first = following + _counter([*passes, *steps]).astype("int64") * share
    origin = tirx.address_of(tirx.BufferLoad(buffer, [0] * len(buffer.shape)))
    for ahead in range(0, share, CACHE_LINE):
        yield tirx.Evaluate(tirx.call_extern("int32", _NAME, origin, first + ahead))


def _first_read(loop: Any, stem: str) -> tuple[Any, Any]:
    """The operand, and how many of its elements come before the one that the loop's block reads."""
    realize = find_all(loop, s_tir.SBlockRealize)[-1]
    read, offset = next(r for r in realize.block.reads if r.source.name.startswith(stem)), 0
    for size, span in zip(read.source.shape, read.region, strict=True):
        offset = offset * size + span.min
    axes = (axis.var for axis in realize.block.iter_vars)
    return read.source, substituted(offset, dict(zip(axes, realize.iter_values, strict=True)))


def _counter(loops: Sequence[Any]) -> Any:
    total = 0
    for loop in loops:
        total = total * loop.extent + loop.loop_var
    return total


def _following(loops: Sequence[Any]) -> dict[Any, Any]:
    """Their variables at the next turn of the innermost."""
    rest, values = _counter(loops) + 1, {}
    for loop in reversed(loops):
        rest, values[loop.loop_var] = rest // loop.extent, rest % loop.extent
    return values
