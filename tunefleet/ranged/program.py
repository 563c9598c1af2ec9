"""A function with symbolic sizes, as plain values: tensors, and the blocks that compute them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunefleet.ranged.indices import Atom, Index

_UNKNOWN = "unknown"


def is_known(index: Index) -> bool:
    """Whether a `Load`'s index is free of values that are read from a tensor."""
    return not any(atom.name.startswith(_UNKNOWN) for atom in index.variables)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Term:
    """A node of an expression. Within a block, equal ones are one object.

    | kind | `detail` | operands |
    |---|---|---|
    | `index` | an `Index` | |
    | `holds` | an `Index`, which is compared with `>= 0` | |
    | `number` | its value | |
    | `load` | a `Tensor` | the indices |
    | `if` | | a condition and two branches, of which only one may be evaluated |
    | `rounded` | the term for its bits, for a CPU that has no such instruction | a float32 |
    | `call` | TVM's operator | its arguments |
    | the name of a TIR node, such as `Add` | | that node's |
    """

    kind: str
    dtype: str
    operands: tuple["Term", ...] = ()
    detail: Any = None

    @cached_property
    def variables(self) -> frozenset[Atom]:
        if isinstance(self.detail, Index):
            return self.detail.variables
        return frozenset[Atom]().union(*(operand.variables for operand in self.operands))

    @cached_property
    def parts(self) -> tuple["Term", ...]:
        """Itself and all below it, each once."""
        below = (part for operand in self.operands for part in operand.parts)
        return (*dict.fromkeys(below), self)


def _as_index(term: Term) -> Index:
    unknown = Atom(f"{_UNKNOWN}{id(term)}", -(2**63), 2**63)
    return Index.of(term.detail if term.kind == "index" else unknown)


@dataclass(frozen=True)
class Load:
    tensor: Tensor
    at: tuple[Index, ...]

    @property
    def variables(self) -> frozenset[Atom]:
        return frozenset[Atom]().union(*(index.variables for index in self.at))


@dataclass(frozen=True, eq=False)
class Block:
    """Its first axes are its output's, in order. It reduces over the rest."""

    name: str
    output: Tensor
    axes: tuple[Atom, ...]
    extents: tuple[Index, ...]
    value: Term
    """An element, or one of the terms of its reduction."""
    combiner: str | None = None
    """`Add`, `Mul`, `Min` or `Max`."""
    start: Term | None = None
    written_order: tuple[int, ...] = ()
    """Our axis for each of the block's loops in TIR."""

    @property
    def rank(self) -> int:
        return len(self.output.shape)

    @property
    def reduced(self) -> range:
        return range(self.rank, len(self.axes))

    @property
    def transposes(self) -> bool:
        """Whether neighbours in a tensor that it reads lie along its last axis but one."""
        return any(self.axes[-2] in x.at[-1].variables for x in self.loads() if len(x.at) > 1)

    def own_index(self, axis: int) -> Index:
        """How the block's expressions name an axis."""
        return Index.of(0 if self.extents[axis] == 1 else self.axes[axis])

    def loads(self, inlined: Collection["Block"] = ()) -> list[Load]:
        """Each once, seen through the blocks that are computed where they are read."""
        return list(dict.fromkeys(self._loads({block.output: block for block in inlined})))

    def _loads(self, inlined: Mapping[Tensor, "Block"]) -> Iterator[Load]:
        for term in self.value.parts:
            if term.kind != "load":
                continue
            at = tuple(map(_as_index, term.operands))
            if (producer := inlined.get(term.detail)) is None:
                yield Load(term.detail, at)
                continue
            values = dict(zip(producer.axes, at, strict=True))
            for load in dict.fromkeys(producer._loads(inlined)):
                yield Load(load.tensor, tuple(index.substitute(values) for index in load.at))


@dataclass(frozen=True)
class Program:
    sizes: tuple[Atom, ...]
    parameters: dict[int, Tensor]
    """By their positions among the function's."""
    blocks: tuple[Block, ...]

    def is_parameter(self, tensor: Tensor) -> bool:
        return tensor in self.parameters.values()

    def readers(self, tensor: Tensor, inlined: Collection[Block]) -> list[Block]:
        stored = (block for block in self.blocks if block not in inlined)
        return [b for b in stored if any(load.tensor is tensor for load in b.loads(inlined))]
