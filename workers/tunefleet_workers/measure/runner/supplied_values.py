"""A task's inputs and reference, where a plugin supplies them."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefleet.compiler.extensions import PluginError, blaming, supplied
from tunefleet.core.signatures import Argument
from tunefleet.core.tensors import Array
from tunefleet_workers.measure.messages import Setup


def generate_inputs(setup: Setup, seed: int) -> dict[int, Array]:
    """By position. Empty if the task has no generator."""
    if (name := setup.conditions.generator) is None:
        return {}
    wanted = {n: a for n, a in enumerate(setup.signature.arguments) if a.role != "output"}
    what = f"the plugin's inputs for '{name}'"
    with blaming(what):
        made = supplied.inputs[name](np.random.default_rng(seed), list(wanted.values()))
    return dict(zip(wanted, _fitting(made, list(wanted.values()), what), strict=True))


def require_repeatable_inputs(setup: Setup) -> None:
    first, second = generate_inputs(setup, 0), generate_inputs(setup, 0)
    if any(first[position].tobytes() != second[position].tobytes() for position in first):
        raise PluginError(
            f"the plugin's inputs for '{setup.conditions.generator}' differ from call to call; "
            "draw them from the generator that the function is given"
        )


def compute_reference(setup: Setup, inputs: Sequence[Array]) -> dict[int, Array]:
    """By position."""
    name, params = setup.conditions.reference or "", setup.conditions.params
    wanted = {n: a for n, a in enumerate(setup.signature.arguments) if a.role != "input"}
    function, what = supplied.references[name], f"the plugin's reference for '{name}'"
    with blaming(what):
        made = function(*inputs, **{key: params[key] for key in _keywords(function) & set(params)})
    return dict(zip(wanted, _fitting(made, list(wanted.values()), what), strict=True))


def _keywords(function: Any) -> set[str]:
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:
        return set()
    return {each.name for each in declared if each.kind is each.KEYWORD_ONLY}


def _fitting(made: Any, wanted: Sequence[Argument], what: str) -> list[Array]:
    arrays = [np.asarray(each) for each in (made if isinstance(made, list | tuple) else [made])]
    shapes, expected = [array.shape for array in arrays], [argument.shape for argument in wanted]
    if shapes != expected or any(array.dtype == object for array in arrays):
        names = ", ".join(argument.name for argument in wanted)
        raise PluginError(f"{what} gave shapes {shapes}; give {expected}, for {names}")
    return arrays
