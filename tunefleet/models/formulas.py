"""Tensors as functions of an index, so that operators fuse by calling each other."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import te, tirx

from tunefleet.core.model_plan import Layout

Index = Sequence[Any]

CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Formula:
    """Indices are in the model's own order, whatever the layout in memory."""

    shape: tuple[int, ...]
    dtype: str
    at: Callable[[Index], Any]
    loads: int = 1
    is_stored: bool = False

    def broadcast(self, index: Index) -> Any:
        own = index[len(index) - len(self.shape) :]
        return self.at([0 if size == 1 else i for size, i in zip(self.shape, own, strict=True)])


@dataclass(frozen=True)
class Storage:
    """How a tensor lies in memory."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    flat: bool = False
    """All axes but the last are one, so that a tile of rows need not end where an image's does."""

    @classmethod
    def of(cls, shape: tuple[int, ...], layout: Layout, flat: bool = False) -> "Storage":
        if layout == "channels_last" and len(shape) == len(CHANNELS_LAST):
            return cls(shape, CHANNELS_LAST, flat)
        return cls(shape, tuple(range(len(shape))))

    @property
    def extents(self) -> tuple[int, ...]:
        sizes = [self.shape[axis] for axis in self.order]
        return (math.prod(sizes[:-1]), sizes[-1]) if self.flat else tuple(sizes)

    def place(self, index: Index) -> list[Any]:
        ordered = [index[axis] for axis in self.order]
        if not self.flat:
            return ordered
        return [ravel(ordered[:-1], [self.shape[axis] for axis in self.order[:-1]]), ordered[-1]]

    def index(self, place: Index) -> list[Any]:
        if self.flat:
            place = [*unravel(place[0], [self.shape[axis] for axis in self.order[:-1]]), place[1]]
        return [place[self.order.index(axis)] for axis in range(len(self.order))]

    def read(self, tensor: te.Tensor) -> Formula:
        return Formula(
            self.shape, dtype_of(tensor), lambda index: tensor(*self.place(index)), is_stored=True
        )


class Stages:
    """Writes the blocks of one kernel, each with a name of its own, since traces go by name."""

    def __init__(self, layout: Layout, flat: bool = False) -> None:
        self.layout: Layout = layout
        self.flat = flat
        self._names: Counter[str] = Counter()

    def storage(self, shape: tuple[int, ...]) -> Storage:
        return Storage.of(shape, self.layout, self.flat)

    def compute(self, name: str, extents: Sequence[int], at: Callable[..., Any]) -> te.Tensor:
        self._names[name] += 1
        number = self._names[name]
        return te.compute(tuple(extents), lambda *i: at(*i), name + str(number) * (number > 1))

    def write(self, name: str, formula: Formula, storage: Storage) -> te.Tensor:
        return self.compute(name, storage.extents, lambda *place: formula.at(storage.index(place)))

    def store(self, name: str, formula: Formula, storage: Storage | None = None) -> Formula:
        if formula.is_stored or not formula.shape:
            return formula
        storage = storage or self.storage(formula.shape)
        return storage.read(self.write(name, formula, storage))


def dtype_of(tensor: te.Tensor) -> str:
    return str(getattr(tensor.dtype, "dtype", tensor.dtype))


def converted(formula: Formula, dtype: str) -> Formula:
    if formula.dtype == dtype:
        return formula
    return replace(formula, dtype=dtype, at=lambda index: formula.at(index).astype(dtype))


def ravel(index: Index, sizes: Sequence[int]) -> Any:
    """Nested like `unravel`, so that TVM sees the two cancel."""
    position = 0
    for axis in reversed(range(len(sizes))):
        if sizes[axis] > 1:
            position = index[axis] * math.prod(sizes[axis + 1 :]) + position
    return position


def unravel(position: Any, sizes: Sequence[int]) -> list[Any]:
    index = []
    for axis, size in enumerate(sizes):
        step = math.prod(sizes[axis + 1 :])
        index.append(position // step if size > 1 else 0)
        position = position % step if size > 1 else position
    return index


def select(position: Any, cases: Sequence[Any]) -> Any:
    """`cases[position]`, for a position that only the kernel knows."""
    chosen = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        chosen = tirx.if_then_else(position < number + 1, cases[number], chosen)
    return chosen


def or_zero(image: Formula, index: Index, reach: Sequence[tuple[int, int]]) -> Any:
    """A pixel, or 0 outside the image. `reach` has the least and the greatest row and column."""
    inside = []
    for i, size, (least, greatest) in zip(index[2:], image.shape[2:], reach, strict=True):
        inside += [i >= 0] * (least < 0) + [i < size] * (greatest >= size)
    if not inside:
        return image.at(index)
    return tirx.if_then_else(tirx.all(*inside), image.at(index), tirx.const(0, image.dtype))
