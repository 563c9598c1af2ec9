"""AVX-512 VNNI: one instruction adds four products of bytes to each of sixteen sums."""

from typing import Any

from tvm import s_tir

from tunefleet.compiler import traces
from tunefleet.kernel import Hardware
from tunefleet_scheduler.search import llvm_imports
from tunefleet_scheduler.search.blocks import Block

DOT_LANES, DOT_LENGTH = 16, 4

# Stock's `dot_16x4_vnni` does not compile with the LLVM in its own wheel. `dot_16x4_avx512` has the
# same meaning, but takes two instructions, of which the first saturates. The trace swaps that
# pair for VNNI's one: the first does all the work, and the second passes it on.
_STOCK_INTRINSIC = "dot_16x4_avx512"
_BYTES, _HALVES, _WORDS = "<64 x i8>", "<32 x i16>", "<16 x i32>"
_SWAPS = (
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


def has_byte_dot(block: Block, hardware: Hardware, vector_axis: int) -> bool:
    """Whether the block multiplies broadcast unsigned bytes by a vector of signed ones."""
    types = [str(access.buffer.dtype) for access in (*block.reads, *block.writes)]
    if "avx512_vnni" not in hardware.features or types != ["uint8", "int8", "int32"]:
        return False
    (data, weights), last = block.reads, block.reduced[-1]
    return (
        block.is_product
        and block.extents[last] % DOT_LENGTH == 0
        and data.plain[-1] == last
        and vector_axis not in data.axes
        and last in weights.plain
    )


def tensorize(schedule: s_tir.Schedule, lanes: Any) -> None:
    traces.load_intrinsic(_STOCK_INTRINSIC)
    schedule.tensorize(lanes, _STOCK_INTRINSIC)
    llvm_imports.carry(schedule, _SWAPS)
