"""Exponentials that run in vector registers, carried in the trace as LLVM IR.

Upstream, `exp`, `tanh`, `sigmoid` and `erf` become one C library call for each lane, whatever the
schedule.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches import llvm_imports

_USE_EXP = {"tirx.exp", "tirx.tanh", "tirx.sigmoid"}
_LLVM_TYPES = {"float32": ("float", "f32"), "float16": ("half", "f16")}

_EXP_RANGE = (-87.3, 89.0)
"""At its ends the result is already 0 and infinity. Denormal results become 0."""
_ROUNDER = 1.5 * 2**23 + 126
"""Adding it rounds to an integer n, and leaves the exponent field of 2^(n - 1) in the low bits."""
_LN2_HEAD = 355 / 512
"""Short enough for its product with n to be exact."""
_ERF_KNEE, _ERF_SATURATION = 1.0, 4.0


def import_definitions(schedule: s_tir.Schedule) -> None:
    """Annotate a finished schedule with a definition for each type and vector width it uses."""
    body = schedule.mod["main"].body
    loops = [loop for loop in find_all(body, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    scopes = [(body, 1), *((loop, lanes) for loop in loops for lanes in _widths(loop))]
    definitions = set()
    for scope, lanes in scopes:
        for call in find_all(scope, tvm.ir.Call):
            name, dtype = getattr(call.op, "name", ""), str(getattr(call.ty, "dtype", ""))
            definitions.update(exp_for(name, dtype, lanes))
            if name == "tirx.erf" and dtype == "float32":
                definitions.add(_define_erf("erff", 1))
    llvm_imports.carry(schedule, definitions)


def exp_for(operation: str, dtype: str, lanes: int) -> list[str]:
    """The definition that an operation such as `tirx.tanh` needs, if any."""
    return [_define_exp(dtype, lanes)] if operation in _USE_EXP and dtype in _LLVM_TYPES else []


def vector_erf(lanes: int) -> tuple[str, str]:
    """A name to call on float32, and its definition."""
    name = f"tunefleet_erf_{lanes}"
    return name, _define_erf(name, lanes)


def _widths(loop: tirx.For) -> set[int]:
    """The loop's own width, and that of a tail peeled from any bounds check inside it."""
    lanes = int(getattr(loop.extent, "value", 1))
    checks = (block.predicate for block in find_all(loop, s_tir.SBlockRealize))
    bounds = (less.b for check in checks for less in find_all(check, tirx.LT))
    return {lanes, *(int(b) % lanes or lanes for b in bounds if isinstance(b, tirx.IntImm))}


@cache
def _define_exp(dtype: str, lanes: int) -> str:
    element, suffix = _LLVM_TYPES[dtype]
    code = _Code(lanes)
    outer, suffix = code.vector(element), f"v{lanes}{suffix}" if lanes > 1 else suffix
    if outer == code.floats:
        result = _exp(code, "%x")
    else:
        wide = _exp(code, code.add(f"fpext {outer} %x to {code.floats}"))
        result = code.add(f"fptrunc {code.floats} {wide} to {outer}")
    return llvm_imports.in_place_of(
        f"llvm.exp.{suffix}", outer, {"x": outer}, code.returning(outer, result)
    )


@cache
def _define_erf(name: str, lanes: int) -> str:
    """TVM never vectorises `erf`. Once this is inlined, LLVM does."""
    code = _Code(lanes)
    floats, suffix = code.floats, f"v{lanes}f32" if lanes > 1 else "f32"
    size = code.clamp(
        code.add(f"call {floats} @llvm.fabs.{suffix}({floats} %x)"), 0, _ERF_SATURATION
    )
    over_x = _fit(lambda square: math.erf(square**0.5) / square**0.5, 0, _ERF_KNEE**2, degree=6)
    near = code.times(size, code.polynomial(over_x, code.times(size, size)))
    tail = _fit(lambda x: math.log(math.erfc(x + _ERF_KNEE)), 0, _ERF_SATURATION - _ERF_KNEE, 7)
    past_knee = code.plus(size, code.number(-_ERF_KNEE))
    rest = _exp(code, code.polynomial(tail, past_knee))
    far = code.add(f"fsub {floats} {code.constant('float', '1.0')}, {rest}")
    value = code.choose(f"olt {floats} {size}, {code.number(_ERF_KNEE)}", near, far)
    signed = code.add(f"call {floats} @llvm.copysign.{suffix}({floats} {value}, {floats} %x)")
    return llvm_imports.function(name, floats, {"x": floats}, code.returning(floats, signed))


def _exp(code: "_Code", x: str) -> str:
    """With x = n ln 2 + r, it is 2 e^r times 2^(n - 1): 2^n itself would overflow too early."""
    x = code.clamp(x, *_EXP_RANGE)
    rounded = code.plus(code.times(x, code.number(1 / math.log(2))), code.number(_ROUNDER))
    n = code.plus(rounded, code.number(-_ROUNDER))
    for part in (_LN2_HEAD, math.log(2) - _LN2_HEAD):
        x = code.plus(code.times(n, code.number(-part)), x)
    reach = math.log(2) / 2
    slope = _fit(lambda r: 2 * math.expm1(r) / r, -reach, reach, degree=5)
    integers = code.vector("i32")
    bits = code.add(f"bitcast {code.floats} {rounded} to {integers}")
    field = code.add(f"shl {integers} {bits}, {code.constant('i32', '23')}")
    power = code.add(f"bitcast {integers} {field} to {code.floats}")
    return code.times(code.polynomial([2, *slope], x), power)


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, lowest first, of the polynomial through the Chebyshev points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


class _Code:
    """Straight-line float32 arithmetic."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._instructions: list[str] = []
        self.floats = self.vector("float")

    def vector(self, element: str) -> str:
        return f"<{self._lanes} x {element}>" if self._lanes > 1 else element

    def constant(self, element: str, text: str) -> str:
        return f"splat ({element} {text})" if self._lanes > 1 else text

    def number(self, value: float) -> str:
        return self.constant("float", f"0x{struct.pack('>d', float(np.float32(value))).hex()}")

    def add(self, instruction: str) -> str:
        name = f"%v{len(self._instructions)}"
        self._instructions.append(f"{name} = {instruction}")
        return name

    def plus(self, left: str, right: str) -> str:
        return self.add(f"fadd contract {self.floats} {left}, {right}")

    def times(self, left: str, right: str) -> str:
        return self.add(f"fmul contract {self.floats} {left}, {right}")

    def choose(self, comparison: str, yes: str, no: str) -> str:
        holds = f"{self.vector('i1')} {self.add(f'fcmp {comparison}')}"
        return self.add(f"select {holds}, {self.floats} {yes}, {self.floats} {no}")

    def clamp(self, x: str, low: float, high: float) -> str:
        """A NaN passes through."""
        for test, limit in (("olt", self.number(low)), ("ogt", self.number(high))):
            x = self.choose(f"{test} {self.floats} {x}, {limit}", limit, x)
        return x

    def polynomial(self, coefficients: Sequence[float], x: str) -> str:
        total = self.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.plus(self.times(total, x), self.number(coefficient))
        return total

    def returning(self, kind: str, result: str) -> str:
        return " ".join([*self._instructions, f"ret {kind} {result}"])
