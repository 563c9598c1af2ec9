"""Computes the outputs that a task's trials are compared with."""

from dataclasses import replace

import numpy as np

from tunefleet.service.children.serve import time_limit
from tunefleet_workers.measure.messages import ReferenceRequest, Setup, WideRequest
from tunefleet_workers.measure.runner import accuracy, places, supplied_values
from tunefleet_workers.measure.runner.buffers import Recipe, Reference

_RECIPES = (Recipe(), Recipe(positive=True), Recipe(fill_outputs=True), Recipe(True, True))
_MOST_BITS = (64, 24, 16, 10)


def compute(setup: Setup, request: ReferenceRequest) -> Reference:
    """Find inputs on which the function gives numbers: NaN would match anything unwritten."""
    supplied_values.require_repeatable_inputs(setup)
    best, best_share = None, 0.0
    for recipe in _RECIPES:
        reference = _run(setup, request, recipe)
        share = min(float(np.mean(~np.isnan(output))) for output in reference.outputs.values())
        if share > best_share:
            best, best_share = reference, share
        if share == 1:
            break
    if best is None:
        raise ValueError(
            "an output is NaN everywhere, so no result could be checked; "
            "give input_ranges or sample inputs that suit the function"
        )
    return best


def with_wide_integers(setup: Setup, usual: Reference, request: WideRequest) -> Reference | None:
    """Adds a second set of inputs, whose integers are as large as the function's rounding allows.

    The first set stays, since large integers drown the floats beside them and settle comparisons.
    """
    widths = (tuple(min(bits, most) for bits in request.integer_bits) for most in _MOST_BITS)
    for bits in dict.fromkeys(widths):
        recipe = replace(usual.recipe, integer_bits=bits)
        if request.twins is None or _rounds_well(setup, request.twins, recipe, request.rtol):
            return replace(usual, wide=_run(setup, request.source, recipe))
    return None


def _rounds_well(
    setup: Setup, twins: tuple[ReferenceRequest, ReferenceRequest], recipe: Recipe, rtol: float
) -> bool:
    exact, rounded = (_run(setup, twin, recipe).outputs for twin in twins)
    arguments = setup.signature.arguments
    error = accuracy.worst_of(
        [accuracy.compare(arguments[n], rounded[n], exact[n]) for n in exact]
    ).relative_error
    return error is not None and error <= rtol


def _run(setup: Setup, request: ReferenceRequest, recipe: Recipe) -> Reference:
    buffers = places.new_buffers(setup, recipe, False, request.widened)
    with time_limit(request.limit_s):
        if request.binary is None:
            buffers.take(supplied_values.compute_reference(setup, buffers.inputs()))
        else:
            places.load(request.binary, buffers, request.entry).run()
    return Reference(recipe, buffers.outputs())
