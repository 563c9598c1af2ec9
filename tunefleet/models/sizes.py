"""Sizes that only a run knows, as polynomials in a normal form, so that equal ones compare equal.

A size that is known is always a plain `int`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

from tunefleet.core.model_program import OPERATIONS, Operation

LARGEST = 2**31 - 1
_UNSEEN = 16
"""Stands in for a size that no sample has shown."""

_serials = itertools.count()
_derived: "WeakValueDictionary[object, Atom]" = WeakValueDictionary()


@dataclass(eq=False)
class Atom:
    """A symbol, or else an operation that polynomials lack."""

    low: int
    high: int
    name: str = ""
    operation: Operation | None = None
    operands: "tuple[Dim, ...]" = ()
    follows_inputs: bool = False
    """Whether the shapes of the model's inputs decide it, and not their values."""
    usual: int | None = None
    """For a symbol, what its kernels are tuned for."""
    serial: int = field(default_factory=_serials.__next__)

    @property
    def size(self) -> "Size":
        return Size((((self,), 1),))


_Product = tuple[Atom, ...]


@dataclass(frozen=True)
class Size:
    """It has no `<`. Ask `is_at_most`, which is true only of what holds in every run."""

    terms: tuple[tuple[_Product, int], ...]

    def __add__(self, other: "Dim") -> "Dim":
        if not isinstance(other, int | Size):
            return NotImplemented
        return _sum([*self.terms, *terms_of(other)])

    def __mul__(self, other: "Dim") -> "Dim":
        if not isinstance(other, int | Size):
            return NotImplemented
        pairs = itertools.product(self.terms, terms_of(other))
        return _sum((_sorted([*a, *b]), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _quotient(self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return _quotient(other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self - self // other * other

    def __rmod__(self, other: "Dim") -> "Dim":
        return other - other // self * self

    @cached_property
    def bounds(self) -> tuple[int, int]:
        least = greatest = 0
        for atoms, factor in self.terms:
            ends = [factor]
            for atom in atoms:
                ends = [
                    end * own for end in (min(ends), max(ends)) for own in (atom.low, atom.high)
                ]
            least, greatest = least + min(ends), greatest + max(ends)
        return least, greatest

    @property
    def atom(self) -> Atom | None:
        """If that is all there is to it."""
        (atoms, factor), *others = self.terms
        return atoms[0] if len(atoms) == factor == 1 and not others else None


Dim = int | Size
Shape = tuple[Dim, ...]


def symbol(name: str, low: int = 0, high: int = LARGEST, follows_inputs: bool = False) -> Size:
    return Atom(low, high, name, follows_inputs=follows_inputs).size


def low(size: Dim) -> int:
    return size if isinstance(size, int) else size.bounds[0]


def high(size: Dim) -> int:
    return size if isinstance(size, int) else size.bounds[1]


def is_at_most(a: Dim, b: Dim) -> bool:
    if low(b - a) >= 0:
        return True
    first, second = (x.atom if isinstance(x, Size) else None for x in (a, b))
    return bool(
        (first and first.operation == "min" and b in first.operands)
        or (second and second.operation == "max" and a in second.operands)
    )


def count(shape: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in shape:
        total = total * size
    return total


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    if is_at_most(a, b) or is_at_most(b, a):
        return a if is_at_most(a, b) else b
    return _derive("min", _either_way(a, b), min(low(a), low(b)), min(high(a), high(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_at_most(a, b) or is_at_most(b, a):
        return b if is_at_most(a, b) else a
    return _derive("max", _either_way(a, b), max(low(a), low(b)), max(high(a), high(b)))


def clamped(size: Dim, least: Dim, greatest: Dim) -> Dim:
    return minimum(maximum(size, least), greatest)


def is_less(a: Dim, b: Dim) -> Dim:
    """1 or 0."""
    return clamped(b - a, 0, 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    return 1 - clamped(maximum(a - b, b - a), 0, 1)


def either(flag: Dim, chosen: Dim, otherwise: Dim) -> Dim:
    return otherwise + flag * (chosen - otherwise)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Of two that are equal unless one is 1."""
    for whole, part in ((a, b), (b, a)):
        if part in (1, whole) or _is_broadcast_from(whole, part) or low(whole) > 1:
            return whole
    return _derive("broadcast", _either_way(a, b), min(low(a), low(b)), max(high(a), high(b)))


def unless_one(size: Dim, otherwise: Dim) -> Dim:
    if size in (1, otherwise) or low(size) > 1:
        return otherwise if size == 1 else size
    ends = min(low(size), low(otherwise)), max(high(size), high(otherwise))
    return _derive("broadcast", (size, otherwise), *ends)


def terms_of(size: Dim) -> tuple[tuple[_Product, int], ...]:
    return size.terms if isinstance(size, Size) else (((), size),) * bool(size)


def atoms_of(size: Dim) -> Iterator[Atom]:
    return (atom for atoms, _ in terms_of(size) for atom in atoms)


def symbols_of(size: Dim) -> set[Atom]:
    """At any depth."""
    found: set[Atom] = set()
    waiting, seen = list(atoms_of(size)), set()
    while waiting:
        if (atom := waiting.pop()) not in seen:
            seen.add(atom)
            found.update(() if atom.operands else [atom])
            waiting += [inner for operand in atom.operands for inner in atoms_of(operand)]
    return found


def follows_inputs(size: Dim) -> bool:
    return all(atom.follows_inputs for atom in atoms_of(size))


def value_at(size: Dim, values: dict[Atom, int]) -> int:
    """A symbol that is not given has its usual value. `values` gains those of the other atoms."""
    for atom in atoms_of(size):
        if atom in values:
            continue
        if atom.operation is not None:
            values[atom] = OPERATIONS[atom.operation](*(value_at(x, values) for x in atom.operands))
        else:
            guess = max(atom.low, min(atom.high, _UNSEEN))
            values[atom] = guess if atom.usual is None else atom.usual
    return sum(n * math.prod(values[atom] for atom in atoms) for atoms, n in terms_of(size))


def usual(size: Dim) -> int:
    return value_at(size, {})


def solve(size: Dim, value: int, atom: Atom, values: Mapping[Atom, int]) -> int | None:
    """What gives the size this value, if the atom is a term of it."""
    if not (factor := dict(terms_of(size)).get((atom,))):
        return None
    return (value - value_at(size - atom.size * factor, dict(values))) // factor


def _sorted(atoms: Iterable[Atom]) -> _Product:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def _rank_of(term: tuple[_Product, int]) -> tuple[int, list[int]]:
    """Multiplying by a product keeps this order, as long division needs."""
    return -len(term[0]), [atom.serial for atom in term[0]]


def _sum(terms: Iterable[tuple[_Product, int]]) -> Dim:
    factors: dict[_Product, int] = {}
    for atoms, factor in terms:
        factors[atoms] = factors.get(atoms, 0) + factor
    kept = sorted((term for term in factors.items() if term[1]), key=_rank_of)
    return Size(tuple(kept)) if kept and kept[0][0] else factors.get((), 0)


def _either_way(a: Dim, b: Dim) -> tuple[Dim, ...]:
    return tuple(sorted((a, b), key=lambda x: [(_rank_of(t), t[1]) for t in terms_of(x)]))


def _derive(operation: Operation, operands: tuple[Dim, ...], least: int, greatest: int) -> Dim:
    if least == greatest:
        return least
    made = Atom(least, greatest, "", operation, operands, all(map(follows_inputs, operands)))
    return _derived.setdefault((operation, operands), made).size


def _is_broadcast_from(whole: Dim, part: Dim) -> bool:
    atom = whole.atom if isinstance(whole, Size) else None
    if atom is None or atom.operation != "broadcast":
        return False
    return any(x == part or _is_broadcast_from(x, part) for x in atom.operands)


def _quotient(a: Dim, b: Dim) -> Dim:
    """Rounded down, and 0 if `b` is."""
    if isinstance(b, int):
        return 0 if not b else (-a) // -b if b < 0 else _quotient_by_number(a, b)
    if (exact := _exact_quotient(a, b)) is not None:
        return exact
    reach = max(-low(a), high(a))
    return _derive("floordiv", (a, b), 0 if min(low(a), low(b)) >= 0 else -reach, reach)


def _quotient_by_number(a: Dim, b: int) -> Dim:
    whole = _sum((atoms, n // b) for atoms, n in terms_of(a) if not atoms or n % b == 0)
    if isinstance(rest := a - whole * b, int):
        return whole
    common = math.gcd(b, *(n for atoms, n in rest.terms if atoms))
    rest, b = _sum((atoms, n // common) for atoms, n in rest.terms), b // common
    for atoms, n in terms_of(rest):
        if len(atoms) == n == 1 and atoms[0].operation == "floordiv":
            numerator, divisor = atoms[0].operands
            if isinstance(divisor, int):
                return whole + (numerator + (rest - atoms[0].size) * divisor) // (divisor * b)
    return whole + _derive("floordiv", (rest, b), low(rest) // b, high(rest) // b)


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    quotient: Dim = 0
    leading, divisor = b.terms[0]
    while a != 0:
        atoms, factor = terms_of(a)[0]
        if factor % divisor or not Counter(leading) <= Counter(atoms):
            return None
        part = _sum([(_sorted((Counter(atoms) - Counter(leading)).elements()), factor // divisor)])
        quotient, a = quotient + part, a - part * b
    return quotient
