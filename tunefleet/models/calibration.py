"""Finds, on the user's samples, each product's steps of bytes, and what rounding it costs."""

import itertools
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from tunefleet.core.hardware import BFLOAT16_DOT
from tunefleet.core.model_plan import Steps
from tunefleet.core.tensors import Array, norm_of_error
from tunefleet.errors import BadInput
from tunefleet.models import precision, rounded_products, steps_of_bytes
from tunefleet.models.fusion import group_nodes
from tunefleet.models.graph import Computed, Offer
from tunefleet.models.importing.importer import Imported
from tunefleet.models.reference import Reference, Run
from tunefleet.models.single_nodes import CannotStep, Values
from tunefleet.protocol.steps import ModelRequest

_SAMPLES_FOR_ERRORS = 2
_MEASURING_S = 120
_LEAST_ERROR = 1e-9
"""Only an implementation that rounds nothing has none."""

_Feed = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class _Product:
    core: Computed
    node: onnx.NodeProto
    takes_bytes: bool


def make_offers(
    model: onnx.ModelProto, imported: Imported, samples: Sequence[_Feed], request: ModelRequest
) -> None:
    """Gives each product that gains from it the ways in which it may be rounded."""
    nodes = {node.output[0]: node for node in model.graph.node if node.output}
    has_dots = request.for_cpu and request.precision == "bf16" and BFLOAT16_DOT in request.features
    products = [
        _Product(core, node, precision.can_take_bytes(group, node, imported.values))
        for group in group_nodes(imported.graph)
        if (core := group.core)
        and core.may_round
        and precision.gains_from_rounding(group, has_dots)
        for node in [nodes[core.may_round[0]]]
    ]
    is_mixed, reference = request.precision == "auto", Reference(model, request.files.model.parent)
    has_bfloat16 = BFLOAT16_DOT in request.features or not request.for_cpu
    if request.precision == "bf16" or (is_mixed and has_bfloat16):
        for product in products:
            product.core.offers.append(Offer())
    if request.precision == "bf16":
        return
    if reference.drawn:
        raise BadInput.about(
            "precision",
            f"{request.label} draws random numbers, so its ranges and errors cannot be measured",
            "leave out --precision, or give bf16",
        )
    try:
        _offer_bytes(reference, [each for each in products if each.takes_bytes], samples)
        if is_mixed:
            _measure_errors(reference, products, samples[:_SAMPLES_FOR_ERRORS])
    except CannotStep as error:
        raise BadInput.about(
            "precision",
            f"{request.label}: onnxruntime cannot run one of its nodes alone ({error}), so its "
            "layers cannot be measured",
            "leave out --precision",
        ) from None
    for core in (product.core for product in products if request.max_error):
        core.offers = [offer for offer in core.offers if offer.error <= (request.max_error or 0)]


def _offer_bytes(
    reference: Reference, products: Sequence[_Product], samples: Sequence[_Feed]
) -> None:
    """None for a product whose input is ever infinite, or always empty."""
    by_result = {product.node.output[0]: product for product in products}
    ranges: dict[_Product, list[Array]] = {}

    def note(node: onnx.NodeProto, operands: Values, _: Collection[str], run: Run) -> Values:
        if (product := by_result.get(node.output[0])) and (x := operands[node.input[0]]).size:
            (axis,) = rounded_products.axes_of(node)[0]
            others = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
            ranges.setdefault(product, []).extend([x.min(others), x.max(others)])
        return run(operands)

    for feed in samples:
        reference.start_sample()
        reference.evaluate(reference.outputs, feed, note)
    for product, ends in ranges.items():
        if np.isfinite(ends).all():
            product.core.offers.append(
                Offer(steps_of_bytes.spanning(np.min(ends, 0), np.max(ends, 0)))
            )


def _measure_errors(
    reference: Reference, products: Sequence[_Product], samples: Sequence[_Feed]
) -> None:
    """Each offer alone. If time is short, neighbours are rounded together and share the error."""
    squares = {(p.core, offer): 0.0 for p in products for offer in p.core.offers}
    for feed in samples:
        reference.start_sample()
        started, values = time.monotonic(), dict(feed)
        exact = reference.evaluate(reference.outputs, feed, partial(_kept_in, values))
        all_s = (time.monotonic() - started) * len(samples) * len(squares) / 2
        together = max(1, math.ceil(all_s / _MEASURING_S))
        for is_bytes in (False, True):
            kind = [(c, offer) for c, offer in squares if (offer.steps is not None) == is_bytes]
            for batch in (kind[n : n + together] for n in range(0, len(kind), together)):
                steps = {name: offer.steps for core, offer in batch for name in core.may_round}
                reference.start_sample()
                known = _before(values, steps)
                results = reference.evaluate(reference.outputs, known, partial(_rounding, steps))
                for key in batch:
                    squares[key] += _error(results, exact) ** 2 / len(batch) / len(samples)
    for core in (product.core for product in products):
        core.offers = [
            replace(offer, error=max(math.sqrt(squares[core, offer]), _LEAST_ERROR))
            for offer in core.offers
        ]


def _kept_in(
    values: Values, _node: onnx.NodeProto, operands: Values, _: Collection[str], run: Run
) -> Values:
    values.update(results := run(operands))
    return results


def _before(values: Values, names: Collection[str]) -> Values:
    """They are in the order in which they were computed."""
    return dict(itertools.takewhile(lambda item: item[0] not in names, values.items()))


def _rounding(
    steps: Mapping[str, Steps | None],
    node: onnx.NodeProto,
    operands: Values,
    _: Collection[str],
    run: Run,
) -> Values:
    if (name := node.output[0]) not in steps:
        return run(operands)
    roundings = (rounded_products.rounding_of(node, place, steps[name]) for place in range(2))
    changed = {n.input[0]: rounded_products.rounded(n, operands[n.input[0]]) for n in roundings}
    return run(operands | changed)


def _error(results: Any, exact: Any) -> float:
    if isinstance(exact, np.ndarray):
        return norm_of_error(results, exact)
    return max(map(_error, results, exact), default=0) if len(results) == len(exact) else math.inf
