"""Integer arithmetic on sizes and loop counters, as polynomials with known bounds.

Equal polynomials have equal names, so a stride or a cancellation is seen without any prover.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Operation = Literal["div", "mod", "min", "max"]


@dataclass(frozen=True, eq=False)
class Atom:
    """A variable, or an operation that is no polynomial."""

    name: str
    low: int
    high: int
    depth: int = 0
    """How many loops and branches must be entered before it has a value."""
    varies: bool = False
    """Whether it differs between the lanes of a vector."""
    operation: Operation | None = None
    operands: tuple["Index", ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.name == other.name


Product = tuple[Atom, ...]


class Index:
    def __init__(self, terms: Mapping[Product, int]) -> None:
        self.terms = {product: factor for product, factor in terms.items() if factor}

    @classmethod
    def of(cls, value: "Index | Atom | int") -> "Index":
        if isinstance(value, Index):
            return value
        return cls({(value,): 1} if isinstance(value, Atom) else {(): value})

    @cached_property
    def name(self) -> str:
        parts = (
            "*".join([str(factor)] * (factor != 1 or not atoms) + [atom.name for atom in atoms])
            for atoms, factor in self.terms.items()
        )
        return "+".join(sorted(parts)) or "0"

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset(atom for product in self.terms for atom in product)

    @cached_property
    def variables(self) -> frozenset[Atom]:
        inner = (operand.variables for atom in self.atoms for operand in atom.operands)
        return frozenset(atom for atom in self.atoms if not atom.operation).union(*inner)

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        low = high = 0
        for product, factor in self.terms.items():
            ends = [factor]
            for atom in product:
                ends = [e * x for e in (min(ends), max(ends)) for x in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @property
    def low(self) -> int:
        return self._bounds[0]

    @property
    def high(self) -> int:
        return self._bounds[1]

    @property
    def number(self) -> int | None:
        """Its value, if that is a constant."""
        return None if self.atoms else self.terms.get((), 0)

    @property
    def depth(self) -> int:
        return max((atom.depth for atom in self.atoms), default=0)

    @property
    def varies(self) -> bool:
        return any(atom.varies for atom in self.atoms)

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index | int | Atom) and self.terms == Index.of(other).terms

    def __add__(self, other: "Index | int") -> "Index":
        terms = dict(self.terms)
        for product, factor in Index.of(other).terms.items():
            terms[product] = terms.get(product, 0) + factor
        return Index(terms)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index({product: factor * other for product, factor in self.terms.items()})
        terms: dict[Product, int] = {}
        for left, first in self.terms.items():
            for right, second in other.terms.items():
                product = tuple(sorted(left + right, key=lambda atom: atom.name))
                terms[product] = terms.get(product, 0) + first * second
        return Index(terms)

    def __floordiv__(self, divisor: "Index | int") -> "Index":
        """The divisor is never negative. One of 0 counts as 1, so that it can be hoisted."""
        return _divide(self, Index.of(divisor))[0]

    def __mod__(self, divisor: "Index | int") -> "Index":
        return _divide(self, Index.of(divisor))[1]

    def ceil_div(self, divisor: "Index | int") -> "Index":
        return (self + divisor - 1) // divisor

    def min(self, other: "Index | int") -> "Index":
        other = Index.of(other)
        if (gap := self - other).high <= 0 or gap.low >= 0:
            return self if gap.high <= 0 else other
        return _applied("min", self, other, min(self.low, other.low), min(self.high, other.high))

    def max(self, other: "Index | int") -> "Index":
        other = Index.of(other)
        if (gap := self - other).high <= 0 or gap.low >= 0:
            return other if gap.high <= 0 else self
        return _applied("max", self, other, max(self.low, other.low), max(self.high, other.high))

    def split(self, atom: Atom) -> tuple["Index", "Index"]:
        """`rest` and `slope`, such that it is `rest + slope * atom`."""
        rest, slope = {}, {}
        for product, factor in self.terms.items():
            if atom in product:
                at = product.index(atom)
                slope[product[:at] + product[at + 1 :]] = factor
            else:
                rest[product] = factor
        return Index(rest), Index(slope)

    def substitute(self, values: Mapping[Atom, "Index"]) -> "Index":
        def value_of(atom: Atom) -> Index:
            if atom.operation is None:
                return values[atom] if atom in values else Index.of(atom)
            left, right = (operand.substitute(values) for operand in atom.operands)
            return OPERATIONS[atom.operation](left, right)

        total = ZERO
        for atoms, factor in self.terms.items():
            total += product_of(map(value_of, atoms)) * factor
        return total

    def recombined(self) -> "Index":
        """With `x // n * n + x % n` as `x`, as when a flat position is unravelled and ravelled."""
        for atom in sorted(self.atoms, key=lambda each: each.name):
            if atom.operation == "mod":
                (rest, slope), (whole, divisor) = self.split(atom), atom.operands
                if (quotient := whole // divisor).atoms <= rest.atoms:
                    other = rest + slope * (whole - quotient * divisor)
                    if not quotient.atoms & other.atoms:
                        return other.recombined()
        return self


ZERO, ONE = Index.of(0), Index.of(1)
OPERATIONS = {"div": Index.__floordiv__, "mod": Index.__mod__, "min": Index.min, "max": Index.max}


def product_of(factors: Iterable[Index]) -> Index:
    total = None
    for factor in factors:
        total = factor if total is None else total * factor
    return ONE if total is None else total


def lane_of(count: int) -> Atom:
    return Atom(f"lane{count}", 0, count - 1, varies=True)


def _applied(operation: Operation, left: Index, right: Index, low: int, high: int) -> Index:
    if low == high:
        return Index.of(low)
    name, depth = f"{operation}({left},{right})", max(left.depth, right.depth)
    varies = left.varies or right.varies
    return Index.of(Atom(name, low, high, depth, varies, operation, (left, right)))


def _divide(whole: Index, divisor: Index) -> tuple[Index, Index]:
    if (number := divisor.number) is None:
        return _plain_division(whole, divisor)
    number = max(number, 1)
    exact = Index({p: f // number for p, f in whole.terms.items() if not p or f % number == 0})
    rest = whole - exact * number
    if rest.low >= 0 and rest.high < number:
        return exact, rest
    # The lanes of `16 * t + lane` all have the same quotient by 32.
    steady = {p: f for p, f in rest.terms.items() if not any(atom.varies for atom in p)}
    unit = math.gcd(number, *(factor for product, factor in steady.items() if product))
    units = Index({product: factor // unit for product, factor in steady.items()})
    within = rest - units * unit
    if 1 < unit < number and within.low >= 0 and within.high < unit:
        quotient, remainder = _divide(units, Index.of(number // unit))
        return exact + quotient, remainder * unit + within
    quotient, remainder = _plain_division(rest, Index.of(number))
    return exact + quotient, remainder


def _plain_division(whole: Index, divisor: Index) -> tuple[Index, Index]:
    least, most = max(divisor.low, 1), max(divisor.high, 1)
    if whole.low >= 0 and whole.high < least:
        return ZERO, whole
    ends = [end // by for end in (whole.low, whole.high) for by in (least, most)]
    return (
        _applied("div", whole, divisor, min(ends), max(ends)),
        _applied("mod", whole, divisor, 0, most - 1),
    )
