"""Weights of 2, 4 or 8 bits, with a scale for each block. They stay that small in the library."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tunefleet.core.few_bits import LARGEST_BYTE, WORD_BITS
from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, Stages, over
from tunefleet.models.graph import Tensor, Unsupported, compute, constant, current
from tunefleet.models.operators.indexing import checked_indices
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.actions import kept, require_equal
from tunefleet.models.primitives.few_bits import multiply_in_bytes
from tunefleet.models.primitives.reductions import summed

_BITS = (2, 4, 8)
_IN_BYTES = 4
"""The accuracy level at which onnxruntime rounds each block of the input to bytes."""


@converts(
    "com.microsoft.MatMulNBits", "K N accuracy_level block_size", bits=_BITS, weight_prepacked=(0,)
)
def _matmul(source: Source) -> Tensor:
    source.lacks(4)
    x, bits = source.x, source.get("bits", 4)
    depth, columns, block = (source.get(name) for name in ("K", "N", "block_size"))
    blocks, rows = -(-depth // block), sizes.count(x.shape[:-1])
    require_equal(x.shape[-1], depth)
    rounds = source.get("accuracy_level") == _IN_BYTES and bits > 2
    x = kept(x) if rounds else x
    words = np.ascontiguousarray(source.required(1)).reshape(columns, blocks, -1).view("int32")
    scales = source.required(2).reshape(columns, blocks).astype("float32")
    zeros = _zero_points(source.stored(3), bits, columns, blocks)
    if rounds and current().for_cpu:
        result = multiply_in_bytes(
            move.reshape(x, [*x.shape[:-1], depth]), words, scales, zeros, bits
        )
    else:
        a = move.pad(move.reshape(x, [rows, depth]), [(0, 0), (0, blocks * block - depth)])
        a = move.reshape(a, [rows, blocks, block])
        a = _rounded_to_bytes(a) if rounds else a
        weights = [
            constant(np.moveaxis(each, 0, -1)) for each in (words, scales, zeros) if each.ndim
        ]
        result = _product(a, weights, bits, None if zeros.ndim else float(zeros))
    result = op.add(result, bias) if (bias := source.operand(5)) else result
    return move.reshape(result, [*x.shape[:-1], columns])


def _zero_points(given: Array | None, bits: int, columns: int, blocks: int) -> Array:
    if given is None:
        return np.array(1 << bits - 1, "float32")
    rows = given.reshape(columns, -1)
    return (_unpacked(rows, bits) if given.dtype == np.uint8 else rows)[:, :blocks].astype(
        "float32"
    )


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, the low bits first."""
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype="uint8") & (1 << bits) - 1
    return np.reshape(parts, (*packed.shape[:-1], -1))


def _rounded_to_bytes(a: Tensor) -> Tensor:
    def magnitude(index: Index, taps: Index, values: Formula) -> Any:
        return tirx.abs(values(*index, *taps))

    def at(index: Index, values: Formula, peaks: Formula) -> Any:
        peak, most = peaks(*index[:2]), tirx.const(LARGEST_BYTE, values.dtype)
        factor = tirx.Select(peak > 0, most / peak, peak)
        return tirx.round(values.at(index) * factor) * (peak / most)

    peaks = summed("peak", a.shape[:2], a.dtype, a.shape[2:], magnitude, a, operator="max")
    return move.indexed("round", a.shape, a.dtype, at, a, peaks)


def _product(a: Tensor, weights: list[Tensor], bits: int, zero: float | None) -> Tensor:
    """`a` goes by row, block and element. The weights are words, scales and perhaps zero points."""
    (blocks, words, columns), in_a_word = weights[0].shape, WORD_BITS // bits
    shape = a.shape[0], columns

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        rows, packed, scales, *zeros = inputs
        block, word, part = over(blocks, "block"), over(words, "word"), over(in_a_word, "part")

        def total(index: Index) -> Any:
            row, column = index
            steps = (packed(block, word, column) >> part * bits & (1 << bits) - 1).astype("float32")
            centre = zeros[0](block, column) if zero is None else tirx.const(zero, "float32")
            weight = (steps - centre) * scales(block, column)
            return te.sum(rows(row, block, word * in_a_word + part) * weight, [block, word, part])

        return stages.store("matmul", Formula(shape, "float32", total))

    return compute(f"matmul{bits}", "matmul", shape, a.dtype, [a, *weights], write)


@converts("com.microsoft.GatherBlockQuantized", "block_size gather_axis quantize_axis", bits=_BITS)
def _gather(source: Source) -> Tensor:
    table, bits = source.required(0), source.get("bits", 4)
    axis, along = (
        source.get(name, n) % table.ndim for name, n in (("gather_axis", 0), ("quantize_axis", 1))
    )
    is_packed = table.dtype == np.uint8
    if is_packed and (axis, along) != (0, table.ndim - 1):
        raise Unsupported(
            "its bytes must be gathered along the first axis, and scaled along the last"
        )
    indices, scales, given = (
        checked_indices(source, [table.shape[axis]]),
        source[2],
        source.stored(3),
    )
    if given is None:
        zeros = np.full([1] * table.ndim, 1 << bits - 1 if is_packed else 0)
    else:
        zeros = _unpacked(given, bits) if is_packed else given
    in_a_byte, block = 8 // bits if is_packed else 1, source.get("block_size", 128)
    end, whole = axis + indices.rank, [*table.shape[:-1], table.shape[-1] * in_a_byte]

    def at(index: Index, steps: Formula, rows: Formula, factors: Formula, centres: Formula) -> Any:
        place = [*index[:axis], move.wrapped(rows.at(index[axis:end]), whole[axis]), *index[end:]]
        value = steps(*place[:-1], place[-1] // in_a_byte).astype("int32")
        value = value >> place[-1] % in_a_byte * bits & (1 << bits) - 1 if is_packed else value
        own = move.replaced(place, along, place[along] // block)
        return (value - centres.broadcast(own).astype("int32")).astype(factors.dtype) * factors.at(
            own
        )

    stored = constant(table if is_packed else table.astype("int8"))
    shape = [*whole[:axis], *indices.shape, *whole[axis + 1 :]]
    return move.indexed(
        "take", shape, scales.dtype, at, stored, indices, scales, constant(zeros.astype("int16"))
    )
