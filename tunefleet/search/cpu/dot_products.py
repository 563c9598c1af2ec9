"""Instructions that add several products to each of sixteen sums.

VNNI and NEON take four products of bytes, AVX512-BF16 two of bfloat16, and any x86 two of int16.
AVX2 stands in for VNNI.
"""

from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir
from tvm.target import Target, codegen

from tunefleet.compiler import traces
from tunefleet.compiler.patches import byte_dot, llvm_imports, word_dot
from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, NEON_DOT, Hardware
from tunefleet.search.analysis.blocks import Block

DOT_LANES, BYTES_AT_ONCE = 16, IN_A_WORD["uint8"]
_AVX2_BITS = 256
_BYTES = {"int8", "uint8"}


@dataclass(frozen=True)
class Dot:
    """One operand is a vector of short runs along the reduction. The other's run is broadcast."""

    axis: int
    dtype: str
    vector_operand: int
    """Its position among the block's reads."""
    kind: str | None = None
    """As `word_dot` names it. None for the bytes of x86, which stock TVM has an intrinsic for."""

    @property
    def length(self) -> int:
        return IN_A_WORD[self.dtype]


def find_dot(block: Block, hardware: Hardware, vector_axis: int) -> Dot | None:
    if not block.is_product:
        return None
    types = [str(access.buffer.dtype) for access in (*block.reads, *block.writes)]
    if types == ["uint8", "int8", "int32"] and _multiplies_bytes(hardware):
        return _byte_dot(block, vector_axis)
    if NEON_DOT in hardware.features and {*types[:2]} <= _BYTES and types[2:] == ["int32"]:
        dot = _word_dot(block, vector_axis, types[0])
        return dot and replace(dot, kind="_".join(types[:2][:: 1 if dot.vector_operand else -1]))
    if BFLOAT16_DOT in hardware.features and types == ["bfloat16", "bfloat16", "float32"]:
        return _word_dot(block, vector_axis, "bfloat16")
    if types == ["int16", "int16", "int32"] and hardware.architecture == "x86_64":
        return _word_dot(block, vector_axis, "int16")
    return None


def tensorize(
    schedule: s_tir.Schedule, block: Any, lanes: Any, dot: Dot, vector_lanes: int
) -> None:
    if dot.kind is None:
        traces.load_intrinsic(byte_dot.STOCK_INTRINSIC)
        schedule.tensorize(lanes, byte_dot.STOCK_INTRINSIC)
        llvm_imports.carry(schedule, byte_dot.swaps(vector_lanes))
    else:
        word_dot.mark(schedule, block, dot.kind, dot.vector_operand)
        # If TVM refuses, it should do so now, and not in a trial's build.
        word_dot.tensorize_marked(schedule.mod)


def _multiplies_bytes(hardware: Hardware) -> bool:
    return (
        has_avx2(hardware) if hardware.vector_bits == _AVX2_BITS else BYTE_DOT in hardware.features
    )


def has_avx2(hardware: Hardware) -> bool:
    is_x86 = hardware.architecture == "x86_64"
    return is_x86 and "avx2" in codegen.llvm_get_cpu_features(Target(hardware.target))


def _byte_dot(block: Block, vector_axis: int) -> Dot | None:
    """The unsigned bytes are broadcast."""
    (data, weights), last = block.reads, block.reduced[-1]
    fits = (
        block.extents[last] % BYTES_AT_ONCE == 0
        and data.plain[-1] == last
        and vector_axis not in data.axes
        and last in weights.plain
    )
    return Dot(last, "uint8", 1) if fits else None


def _word_dot(block: Block, vector_axis: int, dtype: str) -> Dot | None:
    along_lanes = [n for n, read in enumerate(block.reads) if vector_axis in read.axes]
    paired = [
        axis
        for axis in block.reduced
        if block.extents[axis] > 1
        and all(axis in r.plain and sum(axis in t for t in r.terms) == 1 for r in block.reads)
    ]
    if len(along_lanes) != 1 or not paired:
        return None
    return Dot(paired[-1], dtype, along_lanes[0], dtype)
