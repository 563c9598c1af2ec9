"""AVX-512 VNNI: one instruction adds four products of bytes to each of sixteen sums."""

from typing import Any

from tvm import s_tir

from tunefleet.compiler import traces
from tunefleet.compiler.patches import llvm_imports, vnni
from tunefleet.core.hardware import Hardware
from tunefleet.search.analysis.blocks import Block

DOT_LANES, DOT_LENGTH = 16, 4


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
    traces.load_intrinsic(vnni.STOCK_INTRINSIC)
    schedule.tensorize(lanes, vnni.STOCK_INTRINSIC)
    llvm_imports.carry(schedule, vnni.SWAPS)
