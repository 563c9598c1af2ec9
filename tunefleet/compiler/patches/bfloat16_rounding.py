"""Rounds float32 to bfloat16 with `vcvtneps2bf16`, which takes denormals for 0 as we do.

Upstream, a cast to bfloat16 always becomes integer arithmetic.
"""

from collections.abc import Sequence

from tunefleet.compiler.patches import llvm_imports
from tunefleet.compiler.patches.masked_vectors import Definition

_LANES, _INTRINSIC = 16, "llvm.x86.avx512bf16.cvtneps2bf16.512"


def instruction(lanes: int) -> Definition:
    """It takes so many floats, which is a power of two, and gives their bits."""
    name, given = f"tunefleet_to_bfloat16_{lanes}", f"<{lanes} x float>"
    floats, bits = (f"<{lanes} x {kind}>" if lanes > 1 else kind for kind in ("float", "i16"))
    steps, parts = [f"%all = bitcast {floats} %x to {given}"], []
    for first in range(0, lanes, _LANES):
        picked = [first + n % lanes for n in range(_LANES)]
        steps += [
            f"%f{first} = {_shuffle(given, '%all', '%all', picked)}",
            f"%h{first} = call <16 x bfloat> @{_INTRINSIC}(<16 x float> %f{first})",
            # LLVM crashes on short vectors of its own bfloat.
            f"%c{first} = bitcast <16 x bfloat> %h{first} to <16 x i16>",
            f"%b{first} = freeze <16 x i16> %c{first}",
        ]
        parts.append(f"%b{first}")
    width = _LANES
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        steps += [
            f"{a}j = {_shuffle(f'<{width} x i16>', a, b, range(2 * width))}" for a, b in pairs
        ]
        parts, width = [f"{part}j" for part in parts[::2]], 2 * width
    steps.append(f"%own = {_shuffle(f'<{width} x i16>', parts[0], parts[0], range(lanes))}")
    steps.append(f"%bits = bitcast <{lanes} x i16> %own to {bits} ret {bits} %bits")
    return name, llvm_imports.function(name, bits, {"x": floats}, " ".join(steps))


def _shuffle(kind: str, first: str, second: str, lanes: Sequence[int]) -> str:
    numbers = ", ".join(f"i32 {lane}" for lane in lanes)
    return f"shufflevector {kind} {first}, {kind} {second}, <{len(lanes)} x i32> <{numbers}>"
