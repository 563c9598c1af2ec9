"""Random numbers. With a seed they are those of onnxruntime, and each run draws the next ones."""

import operator
from collections.abc import Sequence

from tunefleet.models.formulas import working_type
from tunefleet.models.graph import Tensor
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source, dtype_named
from tunefleet.models.primitives import actions, routines
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import reduce
from tunefleet.models.sizes import Dim


@converts("RandomNormal RandomNormalLike", "dtype mean scale seed shape")
def _normal(source: Source) -> Tensor:
    return _spread(source, True, source.get("scale", 1), source.get("mean", 0))


@converts("RandomUniform RandomUniformLike", "dtype high low seed shape")
def _uniform(source: Source) -> Tensor:
    low = source.get("low", 0)
    return _spread(source, False, source.get("high", 1) - low, low)


@converts("Bernoulli", "dtype seed")
def _bernoulli(source: Source) -> Tensor:
    x = source.x
    chances = op.cast(x, working_type(x.dtype))
    hits = op.compare("lt", _draw(source, x.shape, chances.dtype, False), chances)
    return actions.kept(op.cast(hits, _dtype_of(source, x.dtype)))


@converts("Multinomial", "dtype sample_size seed")
def _multinomial(source: Source) -> Tensor:
    logits, (batch, classes) = op.cast(source.x, "float64"), source.x.shape
    weights = op.function("exp", op.subtract(logits, reduce("max", logits, [1])))
    totals = move.unsqueeze(routines.running(weights, 1, operator.add, 0, False), [1])
    draws = _draw(source, (batch, source.get("sample_size", 1), 1), "float64", False)
    passed = op.compare("le", totals, op.multiply(draws, move.cut(totals, 2, classes - 1, 1)))
    return actions.kept(reduce("sum", op.cast(passed, _dtype_of(source, "int32")), [2], False))


def _spread(source: Source, is_normal: bool, scale: float, offset: float) -> Tensor:
    model = source.operand(0)
    dtype = _dtype_of(source, model.dtype if model else "float32")
    draws = _draw(
        source, model.shape if model else source.get("shape"), working_type(dtype), is_normal
    )
    return actions.kept(op.cast(op.add(op.multiply(draws, scale), offset), dtype))


def _draw(source: Source, shape: Sequence[Dim], dtype: str, is_normal: bool) -> Tensor:
    seed = int(source.get("seed")) % 2**32
    output = Tensor(tuple(shape), dtype)
    return actions.act("draw", [], [output], seed, int(is_normal), *shape)[0]


def _dtype_of(source: Source, default: str) -> str:
    return dtype_named(source.get("dtype")) if source.get("dtype") else default
