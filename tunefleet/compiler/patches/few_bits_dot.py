"""Sums of products of unsigned weights and signed bytes, four to each lane, on any CPU.

Upstream, they exist only for AVX-512 and for Arm, and only in forms that may saturate.
"""

from tunefleet.compiler.patches import llvm_imports
from tunefleet.compiler.patches.masked_vectors import Definition

_WORDS, _HALVES, _BYTES = "<8 x i32>", "<16 x i16>", "<32 x i8>"


def _named(name: str, words: str, body: str) -> Definition:
    parameters = dict.fromkeys(("sums", "weights", "data"), words)
    return name, llvm_imports.function(name, words, parameters, f"{body} ret {words} %x")


IN_HALVES = _named(
    "tunefleet_nibble_dot",
    _WORDS,
    f"%w = bitcast {_WORDS} %weights to {_BYTES} %d = bitcast {_WORDS} %data to {_BYTES} "
    f"%pairs = call {_HALVES} @llvm.x86.avx2.pmadd.ub.sw({_BYTES} %w, {_BYTES} %d) "
    f"%s = bitcast {_WORDS} %sums to {_HALVES} %both = add {_HALVES} %s, %pairs "
    f"%bits = bitcast {_HALVES} %both to {_WORDS} "
    # Left free to, LLVM regroups the additions and runs out of registers.
    f'%x = call {_WORDS} asm sideeffect "", "=x,0"({_WORDS} %bits) memory(none)',
)
"""For AVX2. Each lane keeps two sums of 16 bits, which hold eight steps with weights of 4 bits."""

_JOIN = "tunefleet_joined_halves"
JOINED_HALVES = (
    _JOIN,
    llvm_imports.function(
        _JOIN,
        _WORDS,
        {"sums": _WORDS},
        f"%s = bitcast {_WORDS} %sums to {_HALVES} "
        f"%x = call {_WORDS} @llvm.x86.avx2.pmadd.wd({_HALVES} %s, {_HALVES} splat (i16 1)) "
        f"ret {_WORDS} %x",
    ),
)


def portable(lanes: int) -> Definition:
    words, narrow = f"<{lanes} x i32>", f"<{lanes} x i16>"
    bytes_, halves = (f"<{4 * lanes} x i{bits}>" for bits in (8, 16))
    steps = [
        f"%w = bitcast {words} %weights to {bytes_} %d = bitcast {words} %data to {bytes_}",
        f"%a = zext {bytes_} %w to {halves} %b = sext {bytes_} %d to {halves}",
        f"%products = mul {halves} %a, %b %x0 = add {words} %sums, zeroinitializer",
    ]
    for n in range(4):
        picked = ", ".join(f"i32 {4 * lane + n}" for lane in range(lanes))
        steps += [
            f"%p{n} = shufflevector {halves} %products, {halves} poison, {words} <{picked}>",
            f"%q{n} = sext {narrow} %p{n} to {words}",
            f"%x{n + 1 if n < 3 else ''} = add {words} %x{n}, %q{n}",
        ]
    return _named(f"tunefleet_any_byte_dot_{lanes}", words, " ".join(steps))
