"""What to change in a function that TVM refuses, or that no schedule can reach into."""

import re
from typing import Any

from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all

_UNDECLARED = re.compile(r"buffer (\w+) is used at \S+\.(?:reads|writes)\[.*prior DeclBuffer", re.S)


def on_local_variable(error: BaseException, source: str) -> tuple[int, str] | None:
    """A line and its fault. TVM makes `x = …` a buffer, and then forgets that a block owns it."""
    if not (found := _UNDECLARED.search(str(error))):
        return None
    name = found[1]
    if (line := _line_of(rf"^[ \t]*{name}\s*(:[^=\n]*)?=(?!=)", source)) is None:
        return None
    return line, (
        f"this TVM cannot declare the variable '{name}' directly in a T.sblock; write "
        f"`{name}: T.let[T.float32] = …` with its type, or if it changes, make it a buffer with "
        f'`{name} = T.sblock_alloc_buffer((1,), "float32")`'
    )


def on_unreachable_loops(function: tirx.PrimFunc, name: str, source: str | None) -> str | None:
    """A schedule can change only the loops around a block."""
    loops = find_all(function.body, tirx.For)
    if not loops or any(find_all(loop, s_tir.SBlock) for loop in loops):
        return None
    start = re.search(rf"\bdef {re.escape(name)}\(", source or "")
    line = _line_of(r"^[ \t]*for ", source or "", start.end() if start else 0)
    place = f", such as the one on line {line}" if line and start else ""
    owner = next(filter(_has_loops, find_all(function.body, s_tir.SBlock)), None)
    inside = (
        f" They are all inside '{owner.name_hint}'." if owner and owner.name_hint != "root" else ""
    )
    return (
        f"none of its loops has a T.sblock inside it{place}, so no schedule can change them."
        f"{inside} Put one just inside the loop whose turns are independent, and bind that loop's "
        "variable there with T.axis.spatial"
    )


def _has_loops(block: Any) -> bool:
    return bool(find_all(block.body, tirx.For))


def _line_of(pattern: str, source: str, start: int = 0) -> int | None:
    found = re.compile(pattern, re.MULTILINE).search(source, start)
    return source.count("\n", 0, found.start()) + 1 if found else None
