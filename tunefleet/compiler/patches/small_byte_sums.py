"""What AVX2's sums of bytes in 16 bits need to know about a run of `core.byte_runs`.

Upstream, such sums exist only for AVX-512, and nothing keeps them from saturating.
"""

from tunefleet.compiler.patches import llvm_imports
from tunefleet.compiler.patches.masked_vectors import Definition
from tunefleet.core.byte_runs import OFFSET

_WORDS, _HALVES, _BYTES, _WORD = "<8 x i32>", "<16 x i16>", "<32 x i8>", "<2 x i16>"
_MULTIPLY = f"call {_HALVES} @llvm.x86.avx2.pmadd.ub.sw"
_LARGEST_PAIR = 8128
"""Of two squares. The two numbers then add up to under 128, so their products cannot saturate."""


def _defined(name: str, result: str, body: str, **parameters: str) -> Definition:
    name = f"tunefleet_{name}"
    return name, llvm_imports.function(name, result, parameters, f"{body} ret {result} %x")


def _totals(saturating: bool) -> str:
    """Of the first halves of the words in `%t16`, and of the second ones, as `%t2`."""
    steps = []
    for n in (8, 4, 2):
        wide, narrow = f"<{2 * n} x i16>", f"<{n} x i16>"
        for first in (0, n):
            lanes = ", ".join(f"i32 {first + lane}" for lane in range(n))
            sources = f"{wide} %t{2 * n}, {wide} poison, <{n} x i32> <{lanes}>"
            steps.append(f"%t{n}.{first} = shufflevector {sources}")
        steps.append(
            f"%t{n} = call {narrow} @llvm.uadd.sat.v{n}i16({narrow} %t{n}.0, {narrow} %t{n}.{n})"
            if saturating
            else f"%t{n} = add {narrow} %t{n}.0, %t{n}.{n}"
        )
    return " ".join(steps)


DISTANCES = _defined(
    "distances_of_halves",
    _WORD,
    f"%over = call {_BYTES} @llvm.usub.sat.v32i8({_BYTES} %row, {_BYTES} %centre) "
    f"%under = call {_BYTES} @llvm.usub.sat.v32i8({_BYTES} %centre, {_BYTES} %row) "
    f"%apart = or {_BYTES} %over, %under "
    f"%a = call {_BYTES} @llvm.umin.v32i8({_BYTES} %apart, {_BYTES} splat (i8 127)) "
    f"%pairs = {_MULTIPLY}({_BYTES} %a, {_BYTES} %a) "
    f"%large = icmp sgt {_HALVES} %pairs, splat (i16 {_LARGEST_PAIR}) "
    f"%ones = sext <16 x i1> %large to {_HALVES} %t16 = or {_HALVES} %pairs, %ones "
    f"{_totals(saturating=True)} %x = bitcast {_WORD} %t2 to {_WORD}",
    row=_BYTES,
    centre=_BYTES,
)
"""Between two runs, squared. `TOO_FAR` if it is as much as that, or if one pair is too large."""

STARTS = _defined(
    "starts_of_halves",
    "i32",
    f"%t16 = {_MULTIPLY}({_BYTES} splat (i8 {OFFSET}), {_BYTES} %run) {_totals(saturating=False)} "
    f"%negated = sub {_WORD} zeroinitializer, %t2 %x = bitcast {_WORD} %negated to i32",
    run=_BYTES,
)
"""The two sums that take away what the weights' offset will add."""

WIDENED = _defined(
    "widened_halves",
    _WORDS,
    f"%s = bitcast {_WORDS} %sums to {_HALVES} %f = bitcast {_WORDS} %factors to {_HALVES} "
    f"%x = call {_WORDS} @llvm.x86.avx2.pmadd.wd({_HALVES} %s, {_HALVES} %f)",
    sums=_WORDS,
    factors=_WORDS,
)
