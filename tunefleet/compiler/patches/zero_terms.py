"""Skips the terms of a sum that are zeros by their place, as in a transposed convolution.

Upstream, no schedule instruction puts a condition around a loop. A trace only marks the block, so
stock TVM adds those zeros and gets the same result.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all, rewritten, substituted

_MARK = "tunefleet_zero_terms"


def mark(schedule: s_tir.Schedule, block: Any, sieves: Sequence[Sequence[int]]) -> None:
    """Each sieve is a modulus, an offset, and a factor for each of the block's axes."""
    schedule.annotate(block, _MARK, [number for sieve in sieves for number in sieve])


def skipping(module: tvm.IRModule) -> tvm.IRModule:
    function, tests = module["main"], defaultdict[Any, list[Any]](list)
    for realize in find_all(function.body, s_tir.SBlockRealize):
        if _MARK in realize.block.annotations:
            for variable, test in _placed_tests(function.body, realize):
                tests[variable].append(test)
    if not tests:
        return module

    def guarded(loop: Any) -> Any:
        if loop.loop_var not in tests:
            return loop
        body = tirx.IfThenElse(reduce(tirx.And, tests[loop.loop_var]), loop.body, None)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    return rewritten(module, tirx.For, guarded)


def _placed_tests(root: Any, realize: Any) -> Iterator[tuple[Any, Any]]:
    """Each goes in the last loop that it depends on, provided that nothing else is in there."""
    inside = {loop: find_all(loop, s_tir.SBlockRealize) for loop in find_all(root, tirx.For)}
    nest = [loop for loop, blocks in inside.items() if any(map(realize.same_as, blocks))]
    fixed = {loop.loop_var: loop.min for loop in nest if int(loop.extent) == 1}
    numbers, size = [*map(int, realize.block.annotations[_MARK])], 2 + len(realize.iter_values)
    for start in range(0, len(numbers), size):
        modulus, offset, *factors = numbers[start : start + size]
        terms = (v * n for v, n in zip(realize.iter_values, factors, strict=True) if n)
        rest = tvm.sym.Analyzer().simplify(substituted(sum(terms, offset) % modulus, fixed))
        used = find_all(rest, tirx.Var)
        home = next((loop for loop in nest if any(map(loop.loop_var.same_as, used))), None)
        if home is not None and len(inside[home]) == 1:
            yield home.loop_var, tirx.EQ(rest, 0 * rest)
