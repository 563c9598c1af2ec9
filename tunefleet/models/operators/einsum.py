"""Einsum, as transposes, sums and matmuls, which are then tuned like any others."""

import string
from collections import Counter
from dataclasses import dataclass

from tunefleet.models import sizes
from tunefleet.models.graph import Tensor, Unsupported
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import matmul, reduce

_ELLIPSIS = "..."
_UNNAMED = string.digits
"""The letters of the axes that an ellipsis stands for, which are aligned at their ends."""


@dataclass(frozen=True)
class _Term:
    x: Tensor
    letters: str

    def ordered(self, letters: str) -> Tensor:
        return move.transpose(self.x, [*map(self.letters.index, letters)])

    def shape_of(self, letters: str) -> list[sizes.Dim]:
        return [self.x.shape[self.letters.index(letter)] for letter in letters]

    def summed_except(self, wanted: str) -> "_Term":
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in wanted]
        return _Term(reduce("sum", self.x, axes, False), _among(self.letters, wanted))

    def without_repeats(self) -> "_Term":
        """A letter that occurs twice takes the diagonal."""
        if (letters := "".join(dict.fromkeys(self.letters))) == self.letters:
            return self
        for pair in zip(self.x.shape, self.shape_of(self.letters), strict=True):
            actions.require_equal(*pair)
        places, shape = [*map(letters.index, self.letters)], self.shape_of(letters)
        x = move.viewed("diagonal", self.x, shape, lambda index: [index[n] for n in places])
        return _Term(x, letters)


@converts("Einsum", "equation")
def _einsum(source: Source) -> Tensor:
    left, arrow, right = source.get("equation").replace(" ", "").partition("->")
    pairs = zip(left.split(","), source.inputs, strict=True)
    terms = [_Term(x, _spelled_out(text, x.rank)).without_repeats() for text, x in pairs]
    unnamed = _among(_UNNAMED, "".join(term.letters for term in terms))
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = _ELLIPSIS + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    wanted, result = right.replace(_ELLIPSIS, unnamed), terms[0]
    for n, term in enumerate(terms[1:], 2):
        result = _product(result, term, wanted + "".join(later.letters for later in terms[n:]))
    return result.summed_except(wanted).ordered(wanted)


def _spelled_out(text: str, rank: int) -> str:
    count = rank - len(text.replace(_ELLIPSIS, ""))
    if len(letters := text.replace(_ELLIPSIS, _UNNAMED[len(_UNNAMED) - count :])) != rank:
        raise Unsupported(f"its term '{text}' does not fit an operand with {rank} axes")
    return letters


def _product(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = a.summed_except(wanted + b.letters), b.summed_except(wanted + a.letters)
    both = _among(a.letters, b.letters)
    batch, depth = _among(both, wanted), _except(both, wanted)
    rows, columns = _except(a.letters, both), _except(b.letters, both)
    inner = op.common_shape([a.shape_of(depth), b.shape_of(depth)])

    def matrices(term: _Term, own: str, is_left: bool) -> Tensor:
        outer, kept = term.shape_of(batch), term.shape_of(own)
        first, second = (kept, inner) if is_left else (inner, kept)
        x = term.ordered(batch + (own + depth if is_left else depth + own))
        x = move.expand(x, [*outer, *first, *second])
        return move.reshape(x, [*outer, sizes.count(first), sizes.count(second)])

    product = (matmul if depth else op.multiply)(
        matrices(a, rows, True), matrices(b, columns, False)
    )
    shape = [*product.shape[:-2], *a.shape_of(rows), *b.shape_of(columns)]
    return _Term(move.reshape(product, shape), batch + rows + columns)


def _among(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _except(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)
