"""Disturbs the reference as another order of arithmetic would, to see what that can explain."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import onnx

from tunefleet.core import dtypes
from tunefleet.core.tensors import Array
from tunefleet.models.reference import Run
from tunefleet.models.rounded_products import ROUND_OPERAND
from tunefleet.models.single_nodes import Values

_EXACT = frozenset(
    [
        "Abs",
        "ArgMax",
        "ArgMin",
        "Cast",
        "CastLike",
        "Ceil",
        "Clip",
        "Compress",
        "Concat",
        "ConcatFromSequence",
        "DepthToSpace",
        "Dropout",
        "Equal",
        "Expand",
        "Flatten",
        "Floor",
        "Gather",
        "GatherElements",
        "GatherND",
        "GlobalMaxPool",
        "Greater",
        "GreaterOrEqual",
        "Hardmax",
        "Identity",
        "IsInf",
        "IsNaN",
        "Less",
        "LessOrEqual",
        "Max",
        "MaxPool",
        "MaxUnpool",
        "Min",
        "Neg",
        "NonMaxSuppression",
        "NonZero",
        "OneHot",
        "Pad",
        "Range",
        "ReduceMax",
        "ReduceMin",
        "Relu",
        "Reshape",
        "Round",
        "SequenceAt",
        "SequenceConstruct",
        "SequenceErase",
        "SequenceInsert",
        "Sign",
        "Slice",
        "SpaceToDepth",
        "Split",
        "SplitToSequence",
        "Squeeze",
        "ThresholdedRelu",
        "Tile",
        "TopK",
        "Transpose",
        "Trilu",
        "Unique",
        "Unsqueeze",
        "Where",
    ]
)
"""They round nothing, so nothing excuses a difference in them."""
_APPROXIMATED = frozenset(
    [
        "Acos",
        "Acosh",
        "Asinh",
        "Atanh",
        "Cos",
        "Elu",
        "Erf",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "If",
        "LogSoftmax",
        "Mish",
        "ReduceLogSumExp",
        "Selu",
        "Sigmoid",
        "Sin",
        "Sinh",
        "Softplus",
        "Tanh",
    ]
)
"""Libraries compute them to a few units in the last place of 1, however small the result is."""
_MIX_NEIGHBOURS = frozenset(
    ["Conv", "ConvTranspose", "GridSample", "Resize", "RoiAlign", "Upsample"]
)
"""Winograd's transforms and rounded coordinates bring in errors from all around an element."""
_MANY_STEPS = re.compile("DFT|STFT|RNN|GRU|LSTM|Loop|Scan|.*Attention")
"""Each rounds many times on its way, at the size of its typical results."""
_LAST_PLACES = 8
_NEIGHBOURS_SHARE = 0.2
_UNDERFLOW = 1024
"""Times the smallest normal number. Some code gives 0 for what is near it."""
_SIGNS = 1_000_003


def tolerance_for(dtype: np.dtype[Any], rtol: float | None) -> float:
    """0 for integers."""
    form = dtypes.FLOATS.get(str(dtype))
    return 0.0 if form is None else form.tolerance if rtol is None else rtol


class Rounding:
    """Moves every float that a node reads or writes up or down, by a share of the tolerance.

    The draws 2n and 2n + 1 are opposites, so that one of them tips whatever is on a threshold.
    """

    def __init__(self, draw: int, rtol: float | None, share: float = 1) -> None:
        self._rng, self._direction = np.random.default_rng(draw // 2), (-1) ** draw
        self._rtol, self._share = rtol, share

    def __call__(
        self, node: onnx.NodeProto, operands: Values, live: Collection[str], run: Run
    ) -> Values:
        if node.op_type in _EXACT or node.op_type == ROUND_OPERAND:
            return run(operands)
        # A node from bytes to bytes has no floats to move but its scales.
        moving = operands if node.op_type.startswith(("QLinear", "QGemm")) else live
        results = run({n: self._moved(x) if n in moving else x for n, x in operands.items()})
        return {name: self._moved(value, node.op_type) for name, value in results.items()}

    def _moved(self, value: Any, made_by: str | None = None) -> Any:
        if not isinstance(value, np.ndarray) or not value.size:
            return value
        if not (step := self._share * tolerance_for(value.dtype, self._rtol)):
            return value
        with np.errstate(all="ignore"):
            distance = np.abs(value) * step
            if made_by is not None:
                distance += _least_error(value, made_by, step)
            moved = value + distance * self._signs(value.shape)
            return np.where(np.isfinite(moved), moved, value).astype(value.dtype, copy=False)

    def _signs(self, shape: tuple[int, ...]) -> Array:
        start = int(self._rng.integers(_SIGNS))
        signs = _random_signs(self._direction)[start : start + min(_SIGNS, int(np.prod(shape)))]
        return np.resize(signs, shape)


def _least_error(value: Array, made_by: str, step: float) -> Any:
    form = np.finfo(value.dtype)
    if made_by in _APPROXIMATED:
        return min(step, _LAST_PLACES * float(form.eps))
    has_steps = _MANY_STEPS.fullmatch(made_by)
    if has_steps or (made_by in _MIX_NEIGHBOURS and value.ndim > 2):
        squares = np.square(np.where(np.isfinite(value), value, 0), dtype=np.float64)
        axes = None if has_steps else tuple(range(2, value.ndim))
        return (_NEIGHBOURS_SHARE * step * np.sqrt(squares.mean(axes, keepdims=True))).astype(
            value.dtype
        )
    return float(form.smallest_subnormal if value.itemsize == 2 else _UNDERFLOW * form.tiny)


@cache
def _random_signs(direction: int) -> Array:
    """Drawing new ones for each tensor would take longer than the model does."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8) * direction, 2 * _SIGNS)
