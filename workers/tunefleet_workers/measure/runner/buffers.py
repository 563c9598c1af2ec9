"""The tensors that kernels run on, and the stored form of a reference."""

import copy
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import tvm

from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.host_tensors import as_array
from tunefleet.core import dtypes, tensors
from tunefleet.core.conditions import Conditions
from tunefleet.core.tensors import Array
from tunefleet_workers.measure.messages import Setup, Verdict
from tunefleet_workers.measure.runner import accuracy, custom_values, supplied_values

_SEED = 20_000
_INTEGER_POISON = 0x5A


@dataclass(frozen=True)
class Recipe:
    """How the seeded inputs are drawn."""

    positive: bool = False
    """For functions such as `log`, which negative inputs would turn into NaN."""
    fill_outputs: bool = False
    """For functions that leave part of an output alone, or read it after all."""
    integer_bits: tuple[int, ...] = ()
    """For each argument, how many bits its values fill. With 0, they are the usual small ones."""


@dataclass(frozen=True)
class Reference:
    recipe: Recipe
    outputs: dict[int, Array]
    wide: "Reference | None" = None
    """For a second set of inputs, with large integers."""

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        arrays = {f"output{position}": array for position, array in self.outputs.items()}
        if self.wide is not None:
            arrays |= {f"wide{position}": array for position, array in self.wide.outputs.items()}
            arrays["bits"] = np.array(self.wide.recipe.integer_bits)
        recipe = np.array([self.recipe.positive, self.recipe.fill_outputs])
        np.savez(stream, allow_pickle=False, recipe=recipe, **arrays)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Reference":
        with np.load(io.BytesIO(content)) as archive:

            def named(prefix: str) -> dict[int, Array]:
                names = [name for name in archive.files if name.startswith(prefix)]
                return {int(name.removeprefix(prefix)): archive[name] for name in names}

            recipe, wide = Recipe(*archive["recipe"].tolist()), None
            if "bits" in archive:
                bits = tuple(archive["bits"].tolist())
                wide = cls(replace(recipe, integer_bits=bits), named("wide"))
            return cls(recipe, named("output"), wide)


class Buffers:
    """One tensor for each parameter. `widened` makes the floats float64, with the same values."""

    def __init__(
        self,
        setup: Setup,
        recipe: Recipe,
        widened: bool = False,
        memory: tvm.runtime.Device | None = None,
        each: accuracy.Mapper = map,
    ) -> None:
        self.conditions, self.device, self._each = setup.conditions, tvm.cpu(), each
        self._arguments = setup.signature.arguments
        samples = tensors.read_samples(setup.samples, "inputs") if setup.samples else {}
        given = supplied_values.generate_inputs(setup, _SEED) | {
            position: samples[name] for position, name in setup.conditions.sample_names.items()
        }
        self._initial = [
            _initial_value(setup, position, recipe, given.get(position))
            for position in range(len(self._arguments))
        ]
        types = [
            "float64"
            if widened and argument.dtype in dtypes.FLOATS
            else dtypes.storage(argument.dtype)
            for argument in self._arguments
        ]
        shapes = [argument.shape for argument in self._arguments]
        self.tensors = [
            tvm.runtime.empty(*pair, memory or self.device)
            for pair in zip(shapes, types, strict=True)
        ]
        self._views = list(map(as_array, self.tensors))
        self.constants = [self.tensors[position] for position in setup.conditions.constants]
        self.reset("input", "inout", "output")

    def under(self, conditions: Conditions) -> Self:
        """The same tensors, for a kernel that takes others of them as its constants."""
        other = copy.copy(self)
        other.conditions, other.constants = (
            conditions,
            [self.tensors[n] for n in conditions.constants],
        )
        return other

    def reset(self, *roles: str) -> None:
        """Restore the initial values, and poison what has none."""
        for argument, view, initial in zip(
            self._arguments, self._views, self._initial, strict=True
        ):
            if argument.role not in roles:
                continue
            if initial is not None:
                view[...] = initial
            elif supplied.datatype_of(argument.dtype):
                view.reshape(-1).view(np.uint8)[:] = _INTEGER_POISON
            else:
                view[...] = np.nan if argument.dtype in dtypes.FLOATS else _INTEGER_POISON

    def inputs(self) -> list[Array]:
        """Copies, as numbers."""
        read = (n for n, argument in enumerate(self._arguments) if argument.role != "output")
        return [self._numbers(position).copy() for position in read]

    def take(self, results: Mapping[int, Array]) -> None:
        """As if a kernel had written them."""
        for position, values in results.items():
            custom = supplied.datatype_of(self._arguments[position].dtype)
            self._views[position][...] = custom_values.encode(custom, values) if custom else values

    def outputs(self) -> dict[int, Array]:
        """Copies of the results, with 16-bit floats as float32 so as not to round them again."""
        return {
            position: _stored(self._numbers(position))
            for position, argument in enumerate(self._arguments)
            if argument.role != "input"
        }

    def check(self, reference: Reference) -> Verdict:
        return self._check_inputs() or self._check_outputs(reference)

    def _check_inputs(self) -> Verdict | None:
        for argument, view, initial in zip(
            self._arguments, self._views, self._initial, strict=True
        ):
            is_input = argument.role == "input"
            if is_input and initial is not None and accuracy.differ(view, initial, self._each):
                return Verdict(None, None, f"it overwrote its input {argument.name}")
        return None

    def _check_outputs(self, reference: Reference) -> Verdict:
        return accuracy.worst_of(
            [
                accuracy.compare(
                    self._arguments[position], self._numbers(position), expected, self._each
                )
                for position, expected in reference.outputs.items()
            ]
        )

    def _numbers(self, position: int) -> Array:
        custom, view = supplied.datatype_of(self._arguments[position].dtype), self._views[position]
        return custom_values.decode(custom, view) if custom else view


def _initial_value(
    setup: Setup, position: int, recipe: Recipe, given: Array | None
) -> Array | None:
    argument = setup.signature.arguments[position]
    # A bool has no value to spare as poison.
    if argument.role == "output" and not recipe.fill_outputs and argument.dtype != "bool":
        return None
    custom = supplied.datatype_of(argument.dtype)
    if argument.role != "output" and given is not None:
        if custom:
            return custom_values.encode(custom, given)
        return given.astype(tensors.numpy_type(argument.dtype), order="C")
    ranges, seed = setup.conditions.ranges, _SEED + position
    if recipe.integer_bits and (bits := recipe.integer_bits[position]):
        return tensors.random_bits(argument, seed, bits, recipe.positive)
    low, high = ranges.get(position) or tensors.default_range(argument, recipe.positive)
    if custom is None:
        return tensors.random_array(argument, seed, low, high)
    as_floats = argument.model_copy(update={"dtype": "float64"})
    values = tensors.random_array(as_floats, seed, low, high)
    if custom_values.is_complex(custom):
        values = values + 1j * tensors.random_array(as_floats, seed + _SEED, low, high)
    return custom_values.encode(custom, values)


def _stored(values: Array) -> Array:
    return values.astype(
        "float32" if values.dtype.name in ("float16", "bfloat16") else values.dtype
    )
