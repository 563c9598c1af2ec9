"""Gives a graph's tensors and sizes the numbers by which a stored program knows them."""

from collections.abc import Iterable

from tunefleet.core.model_program import Extents, Polynomial, StoredSize, StoredTensor
from tunefleet.core.tensors import Array
from tunefleet.models import graph, sizes
from tunefleet.models.graph import Tensor
from tunefleet.models.sizes import Atom, Dim
from tunefleet.models.weights import WeightsFile


class Numbering:
    def __init__(self, weights: WeightsFile) -> None:
        """`weights` takes each constant that gets a number."""
        self.sizes: list[StoredSize] = []
        self.tensors: list[StoredTensor] = []
        self.by_tensor: dict[Tensor, int] = {}
        self._by_atom: dict[Atom, int] = {}
        self._weights = weights

    def each(self, tensors: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple(map(self.tensor, tensors))

    def tensor(self, x: Tensor) -> int:
        if x not in self.by_tensor:
            offset = None if x.constant is None else self._weights.place(x.constant)
            self.by_tensor[x] = len(self.tensors)
            self.tensors.append(
                StoredTensor(shape=self.extents(x.shape), dtype=x.dtype, offset=offset, name=x.name)
            )
        return self.by_tensor[x]

    def constant(self, array: Array) -> int:
        return self.tensor(graph.constant(self._weights.keep(array)))

    def extents(self, shape: Iterable[Dim]) -> Extents:
        return tuple(map(self.polynomial, shape))

    def polynomial(self, size: Dim) -> Polynomial:
        if isinstance(size, int):
            return size
        return tuple((factor, *map(self.atom, atoms)) for atoms, factor in size.terms)

    def atom(self, atom: Atom) -> int:
        if atom not in self._by_atom:
            stored = StoredSize(
                usual=sizes.usual(atom.size),
                operation=atom.operation,
                operands=self.extents(atom.operands),
                name=atom.name,
                low=atom.low,
                high=atom.high,
            )
            self._by_atom[atom] = len(self.sizes)
            self.sizes.append(stored)
        return self._by_atom[atom]
