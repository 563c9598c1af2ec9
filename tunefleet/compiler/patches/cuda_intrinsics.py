"""Makes each of TVM's CUDA tensor intrinsics when it is first needed, by rewriting their module.

Upstream, importing the module makes all eighty, which takes some 20 s. So its syntax tree is run
without the statements that register them, and those are kept for later.
"""

import ast
import sys
import types
from functools import cache
from pathlib import Path
from typing import Any

from tvm import s_tir

from tunefleet.compiler.patches.intrinsics_package import skip_intrinsics_import

_MODULE = "tvm.s_tir.tensor_intrin.cuda"


def load(name: str) -> None:
    """Does nothing for a name that is not one of them."""
    if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
        module, postponed = _import_lazily()
        if statement := postponed.pop(name, None):
            _run(statement, module)


def load_wmma(**kinds: Any) -> dict[str, str]:
    """TVM's `get_wmma_intrin_group`, with the group registered."""
    return dict(_import_lazily()[0].get_wmma_intrin_group(**kinds))


def prepare() -> None:
    """For TVM's own code, which imports the module."""
    _import_lazily()


@cache
def _import_lazily() -> tuple[types.ModuleType, dict[str, ast.stmt]]:
    skip_intrinsics_import()
    if _MODULE in sys.modules:
        return sys.modules[_MODULE], {}
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    path = Path(s_tir.__file__).with_name("tensor_intrin") / "cuda.py"
    module.__file__ = str(path)
    postponed: dict[str, ast.stmt] = {}
    for statement in ast.parse(path.read_text()).body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr="register"), [ast.Name(id=constant), *_])):
                postponed[getattr(module, constant)] = statement
            case ast.Expr(ast.Call(ast.Attribute(attr="register"), [ast.Constant(str(name)), *_])):
                postponed[name] = statement
            case _:
                _run(statement, module)
    names_of = module.get_wmma_intrin_group

    def registered_group(**kinds: Any) -> dict[str, str]:
        group = dict(names_of(**kinds))
        for name in group.values():
            load(name)
        return group

    vars(module)["get_wmma_intrin_group"] = registered_group
    return module, postponed


def _run(statement: ast.stmt, module: types.ModuleType) -> None:
    code = compile(ast.Module([statement], []), str(module.__file__), "exec", dont_inherit=True)
    exec(code, vars(module))
