"""LLVM IR that a trace carries in a `pragma_import_llvm` annotation, which stock TVM replays.

Upstream, a schedule cannot say what an LLVM intrinsic or a library call compiles to. An imported
definition can take its place.

The text stays on one line, so that the trace prints as valid Python.
"""

from collections.abc import Iterable, Mapping

import tvm
from tvm import s_tir, tirx

PRAGMA = "pragma_import_llvm"


def function(name: str, result: str, parameters: Mapping[str, str], body: str) -> str:
    """`result` is a type, and `parameters` has the type of each name."""
    typed = ", ".join(f"{kind} %{parameter}" for parameter, kind in parameters.items())
    return f"define dso_local {result} @{name}({typed}) {{ {body} }}"


def in_place_of(intrinsic: str, result: str, parameters: Mapping[str, str], body: str) -> str:
    """LLVM refuses to define an intrinsic, but lets an alias take its name.

    TVM makes every imported function `available_externally`, so the alias must be too, and
    `dso_local` lets the optimiser replace it with the function.
    """
    name, types = intrinsic.removeprefix("llvm."), ", ".join(parameters.values())
    alias = f"@{intrinsic} = available_externally dso_local alias {result} ({types}), ptr @{name}"
    return f"{alias} {function(name, result, parameters, body)}"


def around(statement: tirx.Stmt, definitions: Iterable[str]) -> tirx.Stmt:
    """For a function that has no blocks."""
    text = " ".join(sorted(definitions))
    return tirx.AttrStmt(0, PRAGMA, tvm.ir.StringImm(text), statement) if text else statement


def carry(schedule: s_tir.Schedule, definitions: Iterable[str]) -> None:
    """Add to what the function imports already."""
    block = schedule.mod["main"].body.block
    earlier = str(block.annotations.get(PRAGMA, ""))
    if new := sorted({definition for definition in definitions if definition not in earlier}):
        root = schedule.get_sblock(str(block.name_hint))
        if earlier:
            schedule.unannotate(root, PRAGMA)
        schedule.annotate(root, PRAGMA, " ".join([earlier, *new]).strip())
