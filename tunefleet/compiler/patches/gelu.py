"""GELU's `1 + erf(x)` as plain arithmetic, in which only the absolute error counts.

Upstream, `erf` is never vectorised. This form takes a third of the work of an exact one.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.patches import llvm_imports

_SATURATION = 4.0
_DEGREE, _SQUARINGS = 8, 3


def one_plus_erf(x: Any, named: Callable[[Any], Any], lanes: int = 1) -> Any:
    """In float32. `named` gives a variable for a value that is used again."""

    def number(value: float) -> Any:
        single = tirx.const(value, "float32")
        return tirx.Broadcast(single, lanes) if lanes > 1 else single

    size = named(tvm.ir.Call(tvm.ir.Op.get("tirx.fabs"), [x := named(x)], ret_ty=x.ty))
    power = number(_root()[-1])
    for coefficient in reversed(_root()[:-1]):
        power = tirx.Add(tirx.Mul(power, size), number(coefficient))
    for _ in range(_SQUARINGS):
        power = tirx.Mul(power := named(power), power)
    is_far = tirx.GT(size, number(_SATURATION))
    tail = named(tirx.Select(is_far, number(0), tirx.Div(number(1), power)))
    return tirx.Select(tirx.LT(x, number(0)), tail, tirx.Sub(number(2), tail))


def spelt_out(module: tvm.IRModule) -> tvm.IRModule:
    """For a trace that carries an `erf` of its own, with which stock TVM is left."""
    root = (function := module["main"]).body
    if not isinstance(root, s_tir.SBlockRealize):
        return module
    if "@erff" not in str(root.block.annotations.get(llvm_imports.PRAGMA, "")):
        return module
    body = tvm_ffi.structural_map(root, (tirx.Add, _spelt_out))
    return tvm.IRModule({"main": function.with_body(body)}, module.attrs)


def _spelt_out(total: Any) -> Any:
    bound: list[tuple[Any, Any]] = []

    def named(value: Any) -> Any:
        bound.append((variable := tirx.Var("part", "float32"), value))
        return variable

    for call, one in ((total.a, total.b), (total.b, total.a)):
        is_erf = isinstance(call, tvm.ir.Call) and getattr(call.op, "name", "") == "tirx.erf"
        if is_erf and str(call.ty.dtype) == "float32" and _is_one(one):
            total = one_plus_erf(call.args[0], named)
    for variable, value in reversed(bound):
        total = tirx.Let(variable, value, total)
    return total


def _is_one(value: Any) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == 1


@cache
def _root() -> list[float]:
    """The polynomial whose power of -8 is nearest to erfc, lowest coefficient first."""
    points = np.linspace(0, _SATURATION, 200)[1:]
    tails = np.vectorize(math.erfc)(points)
    roots = tails ** -(0.5**_SQUARINGS)
    weights = points * tails / roots
    return [
        1,
        *np.polynomial.polynomial.polyfit(points, (roots - 1) / points, _DEGREE - 1, w=weights),
    ]
