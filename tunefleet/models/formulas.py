"""Tensors as functions of an index, so that operators fuse by calling each other."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import te, tirx
from tvm_ffi import structural_equal

from tunefleet.compiler import rounding
from tunefleet.core import dtypes
from tunefleet.core.model_plan import Layout
from tunefleet.models import sizes
from tunefleet.models.sizes import Atom, Dim, Shape

Index = Sequence[Any]

VARIABLES: dict[Atom, Any] = {}
"""What stands for each atom in a kernel, where it becomes a parameter. Each model starts anew."""


def term(size: Dim, dtype: str = "int32") -> Any:
    """A size as a kernel computes it. Every size that meets an index goes through here."""
    if isinstance(size, int):
        return size

    def variable(atom: Atom) -> Any:
        return VARIABLES.setdefault(atom, tirx.Var("size", "int32")).astype(dtype)

    products = (
        functools.reduce(operator.mul, map(variable, atoms), tirx.const(factor, dtype))
        for atoms, factor in size.terms
    )
    return functools.reduce(operator.add, products)


def as_number(size: Dim, dtype: str) -> Any:
    return tirx.const(size, dtype) if isinstance(size, int) else term(size, "int64").astype(dtype)


def working_type(dtype: str) -> str:
    """Formulas compute in float32 whatever is stored in half of that."""
    return dtypes.wide(dtype) if dtype in dtypes.FLOATS else dtype


@dataclass(frozen=True)
class Formula:
    """Indices are in the model's own order, whatever the layout in memory."""

    shape: Shape
    dtype: str
    at: Callable[[Index], Any]
    loads: int = 1
    is_stored: bool = False

    def __call__(self, *index: Any) -> Any:
        return self.at(index)

    def broadcast(self, index: Index) -> Any:
        own = index[len(index) - len(self.shape) :]
        return self.at([0 if size == 1 else i for size, i in zip(self.shape, own, strict=True)])


@dataclass(frozen=True)
class Storage:
    """How a tensor lies in memory. A single number has one axis there."""

    shape: Shape
    order: tuple[int, ...]
    """It may leave out axes of one element."""
    flat: bool = False
    """All axes but the last are one, so that a tile of rows need not end where an image's does."""

    @classmethod
    def of(cls, shape: Shape, layout: Layout, flat: bool = False) -> "Storage":
        if layout == "channels_last" and len(shape) > 2:
            return cls(shape, (0, *range(2, len(shape)), 1), flat)
        return cls(shape, tuple(range(len(shape))))

    @property
    def extents(self) -> Shape:
        ordered = [self.shape[axis] for axis in self.order] or [1]
        return (sizes.count(ordered[:-1]), ordered[-1]) if self.flat else tuple(ordered)

    def place(self, index: Index) -> list[Any]:
        ordered = [index[axis] for axis in self.order] or [0]
        if not self.flat:
            return ordered
        return [ravel(ordered[:-1], [self.shape[axis] for axis in self.order[:-1]]), ordered[-1]]

    def index(self, place: Index) -> list[Any]:
        if self.flat:
            place = [*unravel(place[0], [self.shape[axis] for axis in self.order[:-1]]), place[1]]
        by_axis = dict(zip(self.order, place, strict=False))
        return [by_axis.get(axis, 0) for axis in range(len(self.shape))]

    def read(self, tensor: te.Tensor) -> Formula:
        stored = Formula(self.shape, dtype_of(tensor), lambda i: tensor(*self.place(i)), 1, True)
        return converted(stored, working_type(stored.dtype))


class Stages:
    """Writes the blocks of one kernel, each with a name of its own, since traces go by name."""

    def __init__(self, layout: Layout, flat: bool = False) -> None:
        self.layout: Layout = layout
        self.flat = flat
        self.order_of_sums: tuple[int, ...] | None = None
        """For a matmul whose result is transposed."""
        self.sum_type: str | None = None
        """For a product whose operands have been made integers."""
        self.facts: dict[str, Any] = {}
        """What the function's writer needs to know, if it has one."""
        self._names: Counter[str] = Counter()

    def storage(self, shape: Shape) -> Storage:
        return Storage.of(shape, self.layout, self.flat)

    def compute(self, name: str, extents: Sequence[Dim], at: Callable[..., Any]) -> te.Tensor:
        self._names[name] += 1
        number = self._names[name]
        own_name = name + str(number) * (number > 1)
        return te.compute(tuple(map(term, extents)), lambda *i: at(*i), own_name)

    def write(self, name: str, formula: Formula, storage: Storage) -> te.Tensor:
        return self.compute(name, storage.extents, lambda *place: formula.at(storage.index(place)))

    def store(self, name: str, formula: Formula, storage: Storage | None = None) -> Formula:
        return formula if formula.is_stored else self.copy(name, formula, storage)

    def copy(self, name: str, formula: Formula, storage: Storage | None = None) -> Formula:
        storage = storage or self.storage(formula.shape)
        return storage.read(self.write(name, formula, storage))


def over(size: Dim, name: str) -> Any:
    """An axis to reduce along."""
    return te.reduce_axis((0, term(size)), name)


def dtype_of(tensor: te.Tensor) -> str:
    return str(getattr(tensor.dtype, "dtype", tensor.dtype))


def converted(formula: Formula, dtype: str) -> Formula:
    if formula.dtype == dtype:
        return formula
    return replace(formula, dtype=dtype, at=lambda index: cast(formula.at(index), dtype))


def rounded(formula: Formula) -> Formula:
    return Formula(formula.shape, "bfloat16", lambda index: rounding.to_bfloat16(formula.at(index)))


def cast(value: Any, dtype: str) -> Any:
    """It undoes a widening, so that what is only moved stays as narrow as it is stored."""
    if isinstance(value, tirx.Cast) and str(value.value.ty.dtype) == dtype:
        return value.value if str(value.ty.dtype) == working_type(dtype) else value.astype(dtype)
    return value.astype(dtype)


def ravel(index: Index, shape: Sequence[Dim]) -> Any:
    """It undoes `unravel` itself, since TVM cannot where the sizes vary."""
    position = 0
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1:
            position = index[axis] * term(sizes.count(shape[axis + 1 :])) + position
    first = next((i for i, size in zip(index, shape, strict=True) if size != 1), None)
    if isinstance(first, tirx.FloorDiv) and structural_equal(unravel(first.a, shape), [*index]):
        return first.a
    return position


def unravel(position: Any, shape: Sequence[Dim]) -> list[Any]:
    index = []
    for axis, size in enumerate(shape):
        step = term(sizes.count(shape[axis + 1 :]))
        index.append(position // step if size != 1 else 0)
        position = position % step if size != 1 else position
    return index


def select(position: Any, cases: Sequence[Any]) -> Any:
    """`cases[position]`, for a position that only the kernel knows."""
    if isinstance(position, int):
        return cases[position]
    chosen = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        chosen = tirx.if_then_else(position < number + 1, cases[number], chosen)
    return chosen


def or_zero(image: Formula, index: Index, reach: Sequence[tuple[Dim, Dim]], zero: int = 0) -> Any:
    """A pixel, or what stands for 0 outside the image. `reach` has the ends of each axis."""
    inside = []
    for i, size, (least, greatest) in zip(index[2:], image.shape[2:], reach, strict=True):
        inside += [i >= 0] * (sizes.low(least) < 0)
        inside += [i < term(size)] * (not sizes.is_at_most(greatest + 1, size))
    if not inside:
        return image.at(index)
    return tirx.if_then_else(tirx.all(*inside), image.at(index), tirx.const(zero, image.dtype))
