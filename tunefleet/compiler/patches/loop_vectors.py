"""Keeps LLVM from vectorising loops whose lengths only a run knows.

Upstream, LLVM 22 may read `x[i % 16]` in such a loop as if it were `x[i]`. It does so only at some
lengths, which a check may not meet.
"""

from collections.abc import Iterable
from typing import Any

from tvm import tirx

from tunefleet.compiler.ir import find_all

_OFF = "-vectorize-loops:bool=0"


def has_open_loops(function: Any) -> bool:
    loops = find_all(function.body, tirx.For)
    return not all(isinstance(loop.extent, tirx.IntImm) for loop in loops)


def target_for(functions: Iterable[Any], target: dict[str, Any] | str) -> dict[str, Any] | str:
    """What is vectorised already stays so."""
    if not any(map(has_open_loops, functions)):
        return target
    options = {"kind": target} if isinstance(target, str) else target
    return options | {"cl-opt": [*options.get("cl-opt", ()), _OFF]}
