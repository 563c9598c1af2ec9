"""Attention and rotary positions. Heads are the second axis, and tokens the third."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, as_number, working_type
from tunefleet.models.graph import Tensor, Unsupported
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import matmul, softmax
from tunefleet.models.sizes import Dim


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """From the batch, the tokens, and all the heads side by side."""
    return move.swap(move.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, depth = x.shape
    return move.reshape(move.swap(x, 1, 2), [batch, tokens, heads * depth])


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None,
    adjust: Callable[[Tensor], Tensor],
    shares_of: Callable[[Tensor], Tensor] = lambda scores: softmax(scores, [-1]),
) -> Tensor:
    """`adjust` masks the scaled scores. Queries that share a head of keys become rows of one."""
    (batch, heads, tokens, depth), (_, shared_heads, length, _) = queries.shape, keys.shape
    if not (scale or isinstance(depth, int)):
        raise Unsupported("the size of its heads varies")
    wide = working_type(queries.dtype)
    grouped = batch, shared_heads, heads // shared_heads * tokens
    products = matmul(move.reshape(queries, [*grouped, depth]), move.swap(keys), wide)
    scores = move.reshape(products, [batch, heads, tokens, length])
    shares = shares_of(adjust(op.multiply(scores, scale or sizes.low(depth) ** -0.5)))
    mixed = matmul(move.reshape(shares, [*grouped, length]), values, wide)
    return move.reshape(op.cast(mixed, queries.dtype), [batch, heads, tokens, values.shape[3]])


def capped(scores: Tensor, cap: float) -> Tensor:
    return op.multiply(op.function("tanh", op.divide(scores, cap)), cap) if cap else scores


def causal(scores: Tensor, past: Tensor, window: int = -1, limits: Tensor | None = None) -> Tensor:
    """Each token sees the last `window` up to itself, and none from its sequence's limit on.

    `past` and `limits` have an int32 for each sequence, or one for all.
    """

    def at(index: Index, own: Formula, starts: Formula, *ends: Formula) -> Any:
        batch, _, token, seen = index
        end = starts.broadcast([batch]) + token + 1
        end = tirx.min(end, ends[0].broadcast([batch])) if ends else end
        tests = [move.as_index(seen) < end, *[move.as_index(seen) >= end - window] * (window >= 0)]
        return tirx.Select(tirx.all(*tests), own.at(index), tirx.const(-math.inf, own.dtype))

    operands = scores, past, *filter(None, [limits])
    return move.indexed("causal", scores.shape, scores.dtype, at, *operands)


def rotated(x: Tensor, cosines: Tensor, sines: Tensor, is_interleaved: bool) -> Tensor:
    """The angles go by sequence, token and pair. What they do not reach of a head stays."""
    pairs, depth = cosines.shape[-1], x.shape[3]
    shape = [*x.shape[:3], *((pairs, 2) if is_interleaved else (2, pairs))]
    side, pair = (4, 3) if is_interleaved else (3, 4)

    def at(index: Index, own: Formula, cosine: Formula, sine: Formula) -> Any:
        angle = index[0], index[2], index[pair]
        sign = (2 * move.as_index(index[side]) - as_number(1, "int32")).astype(own.dtype)
        other = own.at(move.replaced(index, side, 1 - index[side]))
        return own.at(index) * cosine.broadcast(angle) + other * sign * sine.broadcast(angle)

    first = move.reshape(move.cut(x, 3, 0, 2 * pairs), shape)
    turned = move.indexed("rotary", shape, x.dtype, at, first, cosines, sines)
    rest = move.cut(x, 3, 2 * pairs, depth - 2 * pairs)
    return move.concat([move.reshape(turned, [*x.shape[:3], 2 * pairs]), rest], 3)
