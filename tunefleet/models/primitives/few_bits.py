"""A matmul of weights in 4 or 8 bits and an input that is rounded to bytes, block by block."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from tunefleet.core.few_bits import COLUMNS_AT_ONCE, LARGEST_BYTE, STRIP, WORD_BITS
from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, Stages, over, ravel, unravel
from tunefleet.models.graph import Tensor, compute, constant


@dataclass(frozen=True)
class FewBits:
    bits: int
    zero: float | None
    """None if each block has its own."""


def multiply_in_bytes(x: Tensor, words: Array, scales: Array, zeros: Array, bits: int) -> Tensor:
    """The weights go by column and block. There may be one zero point for them all."""
    (columns, blocks, length), in_a_word = words.shape, WORD_BITS // bits
    block, depth, leading = length * in_a_word, sizes.low(x.shape[-1]), x.shape[:-1]
    detail = FewBits(bits, None if zeros.ndim else float(zeros))
    shape, by_block = (*leading, columns), (sizes.count(leading), blocks)

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        given, packed, factors, *centres = inputs
        stages.facts |= {"bits": bits} | ({} if centres else {"zero": int(zeros)})

        def element(row: Any, number: Any, place: Any) -> Any:
            value = given(*unravel(row, leading), column := number * block + place)
            return tirx.if_then_else(column < depth, value, 0.0) if depth % block else value

        rows, k = stages.compute("blocks", (*by_block, block), element), over(block, "k")
        peaks = stages.compute("peaks", by_block, lambda *i: te.max(tirx.abs(rows(*i, k)), k))

        def in_steps(*index: Any) -> Any:
            factor = tirx.Select((peak := peaks(*index[:2])) > 0, LARGEST_BYTE / peak, peak)
            return tirx.round(rows(*index) * factor).astype("int8")

        steps = stages.compute("steps", (*by_block, block), in_steps)
        number, word, part = over(blocks, "block"), over(length, "word"), over(in_a_word, "part")

        def total(index: Index) -> Any:
            row, strip, lane = ravel(index[:-1], leading), index[-1] // STRIP, index[-1] % STRIP
            weight = packed(strip, number, word, lane) >> part * bits & (1 << bits) - 1
            centre = centres[0](strip, number, lane) if centres else detail.zero
            value = steps(row, number, word * in_a_word + part).astype("float32")
            unit = peaks(row, number) / LARGEST_BYTE * factors(strip, number, lane)
            return te.sum(value * (weight.astype("float32") - centre) * unit, [number, word, part])

        return stages.store("matmul", Formula(shape, "float32", total))

    weights = [constant(_in_strips(each)) for each in (words, scales, zeros) if each.ndim]
    return compute(f"matmul{bits}", "matmul", shape, x.dtype, [x, *weights], write, detail=detail)


def _in_strips(by_column: Array) -> Array:
    """Each strip of columns is read from its start to its end."""
    if lacking := -len(by_column) % COLUMNS_AT_ONCE:
        by_column = np.pad(by_column, [(0, lacking), *[(0, 0)] * (by_column.ndim - 1)])
    return np.moveaxis(by_column.reshape(-1, STRIP, *by_column.shape[1:]), 1, -1)
