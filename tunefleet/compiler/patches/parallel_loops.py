"""Runs a loop on all cores, where the search has shown that its turns are independent.

Upstream, `parallel` refuses any block that reads what it writes, as a running sum does. A trace
only marks the loop, which stock TVM runs on one core.
"""

from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all, rewritten

_MARK = "tunefleet_parallel"


def mark(schedule: s_tir.Schedule, loop: Any) -> None:
    schedule.annotate(loop, _MARK, 1)


def spread(module: tvm.IRModule) -> tvm.IRModule:
    function = module["main"]
    if not any(_MARK in loop.annotations for loop in find_all(function.body, tirx.For)):
        return module
    return rewritten(module, tirx.For, _parallel_if_marked)


def _parallel_if_marked(loop: Any) -> Any:
    if _MARK not in loop.annotations:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.PARALLEL, loop.body)
