"""Swaps the two instructions of stock's AVX-512 dot product for VNNI's one.

Upstream, `dot_16x4_vnni` does not compile with the LLVM in TVM's own wheel. `dot_16x4_avx512` has
the same meaning, but takes two instructions, of which the first saturates. With these definitions
in the trace, the first does all the work, and the second passes it on.
"""

from tunefleet.compiler.patches import llvm_imports

STOCK_INTRINSIC = "dot_16x4_avx512"
_BYTES, _HALVES, _WORDS = "<64 x i8>", "<32 x i16>", "<16 x i32>"
SWAPS = (
    llvm_imports.in_place_of(
        "llvm.x86.avx512.pmaddubs.w.512",
        _HALVES,
        {"data": _BYTES, "weights": _BYTES},
        f"%sums = call {_WORDS} @llvm.x86.avx512.vpdpbusd.512"
        f"({_WORDS} zeroinitializer, {_BYTES} %data, {_BYTES} %weights) "
        f"%bits = bitcast {_WORDS} %sums to {_HALVES} ret {_HALVES} %bits",
    ),
    llvm_imports.in_place_of(
        "llvm.x86.avx512.pmaddw.d.512",
        _WORDS,
        {"bits": _HALVES, "ones": _HALVES},
        f"%sums = bitcast {_HALVES} %bits to {_WORDS} ret {_WORDS} %sums",
    ),
)
