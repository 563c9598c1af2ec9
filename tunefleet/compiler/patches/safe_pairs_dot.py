"""AVX2's sums of products of bytes, for the weights of `core.byte_pairs`.

Upstream, they exist only for AVX-512. Each takes eight sums, eight words of unsigned bytes, and
eight of weights.
"""

from tunefleet.compiler.patches import llvm_imports
from tunefleet.compiler.patches.masked_vectors import Definition

_WORDS, _HALVES, _BYTES = "<8 x i32>", "<16 x i16>", "<32 x i8>"
_MULTIPLY = f"call {_WORDS} @llvm.x86.avx2.pmadd.wd"


def _adding(name: str, terms: str) -> Definition:
    body = (
        f"{terms} %total = add {_WORDS} %sums, %terms "
        # Left free to, LLVM regroups the additions and runs out of registers.
        f'%x = call {_WORDS} asm sideeffect "", "=x,0"({_WORDS} %total) memory(none) '
        f"ret {_WORDS} %x"
    )
    parameters = dict.fromkeys(("sums", "data", "weights"), _WORDS)
    return name, llvm_imports.function(name, _WORDS, parameters, body)


OF_WORDS = _adding(
    "tunefleet_dot_of_safe_pairs",
    f"%a = bitcast {_WORDS} %data to {_BYTES} %b = bitcast {_WORDS} %weights to {_BYTES} "
    f"%pairs = call {_HALVES} @llvm.x86.avx2.pmadd.ub.sw({_BYTES} %a, {_BYTES} %b) "
    f"%terms = {_MULTIPLY}({_HALVES} %pairs, {_HALVES} splat (i16 1))",
)
OF_LEFTOVERS = _adding(
    "tunefleet_dot_of_leftovers",
    f"%a = bitcast {_WORDS} %data to {_HALVES} %b = bitcast {_WORDS} %weights to {_HALVES} "
    f"%seconds = lshr {_HALVES} %a, splat (i16 8) "
    f"%terms = {_MULTIPLY}({_HALVES} %seconds, {_HALVES} %b)",
)
