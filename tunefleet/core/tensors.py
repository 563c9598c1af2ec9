"""A kernel's inputs: seeded random ones, and the user's samples and ranges."""

import io
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from tunefleet.core import dtypes
from tunefleet.core.signatures import Argument, Signature
from tunefleet.errors import BadInput

Array = np.ndarray[Any, np.dtype[Any]]

_CHUNK = 1 << 18


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def to_bfloat16(values: Array) -> Array:
    """To the nearest, and at a tie to the even. Denormals become 0, as `vdpbf16ps` reads them."""
    with np.errstate(invalid="ignore"):
        rounded: Array = values.astype(ml_dtypes.bfloat16)
        rounded[np.abs(values) < np.finfo(np.float32).tiny] = 0
    return rounded


def to_unsigned(signed: Array) -> Array:
    """Bytes that are 128 greater."""
    return np.asarray(signed.view(np.uint8) ^ 0x80)


def is_inexact(argument: Argument) -> bool:
    return argument.dtype in dtypes.FLOATS or dtypes.custom_name(argument.dtype) is not None


def default_range(argument: Argument, positive: bool) -> tuple[float, float]:
    """Floats centre on zero, so that sums do not all look alike. Indices stay in bounds."""
    if is_inexact(argument):
        return (0.1, 1) if positive else (-1, 1)
    if argument.dtype == "bool":
        return 0, 2
    limits = np.iinfo(argument.dtype)
    if argument.index_limit is not None:
        return 0, min(argument.index_limit, limits.max + 1)
    if positive:
        return 1, 8
    return (limits.min, limits.max + 1) if limits.bits == 8 else (max(limits.min, -64), 64)


def random_array(argument: Argument, seed: int, low: float, high: float) -> Array:
    # NumPy keeps a bit generator's raw stream the same across versions, but not its distributions.
    bits = np.random.PCG64(seed)
    values = np.empty(argument.size, numpy_type(argument.dtype))
    for start in range(0, argument.size, _CHUNK):
        uniform = (bits.random_raw(min(_CHUNK, argument.size - start)) >> 11) * 2.0**-53
        if argument.dtype in dtypes.FLOATS:
            values[start : start + _CHUNK] = low + uniform * (high - low)
        else:
            first = math.ceil(low)
            values[start : start + _CHUNK] = first + np.floor(uniform * (math.ceil(high) - first))
    return values.reshape(argument.shape)


def random_bits(argument: Argument, seed: int, bits: int, positive: bool) -> Array:
    """Integers that fill so many bits. A quarter are of any smaller width instead."""
    source, is_signed = np.random.PCG64(seed), np.iinfo(argument.dtype).min < 0
    values = np.empty(argument.size, argument.dtype)
    for start in range(0, argument.size, _CHUNK):
        raw, sizes = source.random_raw((2, min(_CHUNK, argument.size - start)))
        drawn = raw.view(np.int64) if is_signed else raw
        dropped = 64 - bits + np.where(sizes % 4 == 0, sizes // 4 % bits, 0)
        drawn >>= dropped.astype(drawn.dtype)
        values[start : start + _CHUNK] = (
            np.maximum(np.where(drawn < 0, ~drawn, drawn), 1) if positive else drawn
        )
    return values.reshape(argument.shape)


def read_samples(content: bytes, label: str) -> dict[str, Array]:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            # A member that is no array comes back as bytes, which `view` refuses.
            return {name: archive[name].view() for name in archive.files}
    except Exception:
        raise BadInput(
            f"{label}: the inputs are not a whole .npz file of numeric arrays; "
            "write one with numpy.savez(file, A=..., B=...)"
        ) from None


def match_samples(
    signature: Signature, samples: Mapping[str, Array], label: str, may_guard: bool = True
) -> dict[int, str]:
    """Which sample each parameter takes, by position."""
    matched = {}
    for position, argument in enumerate(signature.arguments):
        if (sample := samples.get(argument.name)) is None:
            continue
        where = f"{label}: input '{argument.name}'"
        if sample.shape != argument.shape:
            raise BadInput(f"{where} has shape {sample.shape}; give one of shape {argument.shape}")
        kinds = "biu" + "f" * is_inexact(argument) + "c" * bool(dtypes.custom_name(argument.dtype))
        if sample.dtype.kind not in kinds:
            raise BadInput(f"{where} holds {sample.dtype}; give {argument.dtype} values")
        if argument.dtype in dtypes.INTEGERS and sample.size:
            _check_integers(argument, int(sample.min()), int(sample.max()), where, may_guard)
        matched[position] = argument.name
    return matched


def match_ranges(
    signature: Signature,
    ranges: Mapping[str, tuple[float, float]],
    label: str,
    may_guard: bool = True,
) -> dict[int, tuple[float, float]]:
    matched = {}
    for position, argument in enumerate(signature.arguments):
        if argument.name not in ranges:
            continue
        low, high = matched[position] = ranges[argument.name]
        if argument.dtype in dtypes.INTEGERS:
            where = f"{label}: the range of '{argument.name}'"
            if math.ceil(low) >= high:
                raise BadInput(f"{where} holds no whole number; widen it")
            _check_integers(argument, math.ceil(low), math.ceil(high) - 1, where, may_guard)
    return matched


def _check_integers(
    argument: Argument, lowest: int, highest: int, where: str, may_guard: bool
) -> None:
    """`may_guard` is for a user's function, which may test an index such as -1 before using it."""
    limits = np.iinfo(argument.dtype)
    if lowest < limits.min or highest > limits.max:
        raise BadInput(f"{where} runs from {lowest} to {highest}; keep it within {argument.dtype}")
    if argument.index_limit is not None and lowest < 0 and not may_guard:
        raise BadInput(f"{where} goes down to {lowest}, but it is an index; keep it at 0 or more")
    if argument.index_limit is not None and highest >= argument.index_limit:
        raise BadInput(
            f"{where} reaches {highest}, but it indexes {argument.index_limit} rows; "
            f"keep it below {argument.index_limit}"
        )


def norm_of_error(ours: Array, exact: Array) -> float:
    """Over the norm of the exact values. Infinite unless shapes, infinities and NaNs agree."""
    if ours.shape != exact.shape:
        return math.inf
    ours, exact = ours.astype("float64"), exact.astype("float64")
    is_finite = np.isfinite(exact)
    if not np.array_equal(ours[~is_finite], exact[~is_finite], equal_nan=True):
        return math.inf
    error, size = (
        np.linalg.norm(x) for x in (ours[is_finite] - exact[is_finite], exact[is_finite])
    )
    return float(error / size) if size and np.isfinite(error) else math.inf if error else 0.0
