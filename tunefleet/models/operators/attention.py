"""The standard's attention and rotary embedding, and onnxruntime's own."""

import math
from collections.abc import Callable, Sequence

from tunefleet.models import sizes
from tunefleet.models.graph import Tensor, Unsupported, current
from tunefleet.models.operators.quantisation import integer_matmul, unit_of
from tunefleet.models.operators.registry import UseTheBody, converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions, caches
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.attention import (
    attend,
    capped,
    causal,
    join_heads,
    rotated,
    split_heads,
)
from tunefleet.models.primitives.reductions import matmul, normalize, reduce, softmax
from tunefleet.models.sizes import Dim

_Outputs = tuple[Tensor, ...]


@converts(
    "Attention",
    "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size "
    "scale softcap softmax_precision",
)
def _attention(source: Source) -> _Outputs:
    has_window = any(source.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if has_window or source.wants(3) or source.operand(6):
        raise UseTheBody
    heads = (source.get(f"{kind}_num_heads") for kind in ("q", "kv", "kv"))
    queries, *new = (
        split_heads(source[n], count) if source[n].rank == 3 else source[n]
        for n, count in enumerate(heads)
    )
    keys, values = map(_after, new, (source.operand(4), source.operand(5)))
    mask = source.operand(3)
    mask = None if mask is None or _hides_nothing(mask, keys.shape[2]) else mask

    def adjust(scores: Tensor) -> Tensor:
        scores = capped(scores, source.get("softcap", 0))
        if mask is not None:
            is_flags, lacking = mask.dtype == "bool", keys.shape[2] - mask.shape[-1]
            widths = [*[(0, 0)] * (mask.rank - 1), (0, lacking)]
            is_short = source.opset >= 24 and isinstance(lacking, int) and lacking > 0
            whole = move.pad(mask, widths, 0 if is_flags else -math.inf) if is_short else mask
            scores = (
                op.where(whole, scores, -math.inf)
                if is_flags
                else op.add(scores, op.cast(whole, scores.dtype))
            )
        return (
            _causal_after(scores, keys.shape[2] - new[0].shape[2])
            if source.get("is_causal")
            else scores
        )

    def shares_of(scores: Tensor) -> Tensor:
        """A token that sees nothing gets zeros."""
        shares = softmax(scores, [-1])
        if mask is None:
            return shares
        return op.where(op.compare("eq", reduce("max", scores, [-1]), -math.inf), 0, shares)

    result = attend(queries, keys, values, source.get("scale"), adjust, shares_of)
    return join_heads(result) if source.x.rank == 3 else result, keys, values


def _hides_nothing(mask: Tensor, length: Dim) -> bool:
    """PyTorch exports such a mask for a model that has none."""
    if mask.constant is None or mask.shape[-1] != length:
        return False
    return bool(mask.constant.all() if mask.dtype == "bool" else not mask.constant.any())


def _after(new: Tensor, past: Tensor | None) -> Tensor:
    return new if past is None else move.concat([past, new], 2)


def _causal_after(scores: Tensor, past: Dim) -> Tensor:
    return causal(scores, move.from_sizes([past], "int32"))


@converts("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim")
def _rotary_embedding(source: Source) -> Tensor:
    return _with_positions(source, source.get("num_heads"), source.inputs[1:3], source.operand(3))


@converts(
    "com.microsoft.RotaryEmbedding",
    "interleaved num_heads rotary_embedding_dim",
    is_packed_batching=(0,),
    scale=(1,),
)
def _rotary_embedding_from_a_position(source: Source) -> Tensor:
    x, positions = source.x, source[1]
    if positions.rank < 2:
        tokens = move.unsqueeze(move.positions(x.shape[-2], positions.dtype), [0])
        positions = op.add(tokens, positions)
    heads = source.get("num_heads") or x.shape[-1] // (2 * source[2].shape[-1])
    return _with_positions(source, heads, source.inputs[2:], positions)


def _with_positions(
    source: Source, heads: Dim, tables: Sequence[Tensor], positions: Tensor | None
) -> Tensor:
    x = split_heads(source.x, heads) if source.x.rank == 3 else source.x
    pairs = (source.get("rotary_embedding_dim") or x.shape[3]) // 2
    tables = [move.cut(table, -1, 0, sizes.minimum(pairs, table.shape[-1])) for table in tables]
    cosines, sines = _angles_at(positions, tables) if positions else tables
    result = rotated(x, cosines, sines, bool(source.get("interleaved")))
    return join_heads(result) if source.x.rank == 3 else result


def _angles_at(positions: Tensor, tables: Sequence[Tensor]) -> list[Tensor]:
    actions.check_indices(positions, [tables[0].shape[0]], "a position indexes the table of angles")
    return [move.take(table, positions, 0) for table in tables]


@converts(
    "com.microsoft.GroupQueryAttention",
    "do_rotary kv_num_heads local_window_size num_heads qk_norm_epsilon rotary_interleaved scale "
    "smooth_softmax softcap",
    causal=(1,),
    qk_output=(0,),
    sliding_window_cache=(0,),
    k_quant_type=("NONE",),
    v_quant_type=("NONE",),
    kv_cache_bit_width=(0,),
)
def _group_query_attention(source: Source) -> _Outputs:
    source.lacks(12, 13, 16)
    queries, keys, values = _grouped_heads(source)
    tokens, (total,) = queries.shape[2], actions.elements_of(source[6])
    limits = op.add(move.reshape(op.cast(source[5], "int32"), [queries.shape[0]]), 1)
    starts = op.maximum(op.subtract(limits, move.from_sizes(tokens, "int32")), 0)
    epsilon = source.get("qk_norm_epsilon", 1e-6)
    queries, keys = (
        normalize(x, [3], epsilon, gamma, is_centred=False) if (gamma := source.operand(n)) else x
        for n, x in ((14, queries), (15, keys))
    )
    if source.get("do_rotary"):
        following = op.add(move.unsqueeze(starts, [1]), move.positions(tokens, "int32"))
        angles = _angles_at(source.operand(9) or following, [source[7], source[8]])
        is_interleaved = bool(source.get("rotary_interleaved"))
        queries, keys = (rotated(x, angles[0], angles[1], is_interleaved) for x in (queries, keys))
    if past := source.operand(3):
        current().expected.append((total, past.shape[2] + tokens))
        length = sizes.maximum(total, past.shape[2])
        keys = caches.extended(past, keys, 2, length, starts)
        values = caches.extended(source[4], values, 2, length, starts)

    def adjust(scores: Tensor) -> Tensor:
        scores = capped(scores, source.get("softcap", 0))
        if bias := source.operand(10):
            bias = op.cast(bias, scores.dtype)
            scores = op.add(
                scores, move.pad(bias, [*[(0, 0)] * 3, (0, scores.shape[3] - bias.shape[3])])
            )
        return causal(scores, starts, source.get("local_window_size", -1), limits)

    result = attend(queries, keys, values, source.get("scale"), adjust, _shares_in(source))
    return join_heads(result), keys, values


def _grouped_heads(source: Source) -> list[Tensor]:
    counts = [source.get(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if source.operand(1):
        return [split_heads(source[n], count) for n, count in enumerate(counts)]
    return move.split(split_heads(source.x, sum(counts)), 1, counts)


def _shares_in(source: Source) -> Callable[[Tensor], Tensor]:
    """A sink is one more score, whose share goes to no value."""
    sinks = source.operand(11)

    def shares_of(scores: Tensor) -> Tensor:
        if not sinks and source.get("smooth_softmax", 0) != 1:
            return softmax(scores, [-1])
        sink = move.along(op.cast(sinks, scores.dtype), 1, 4) if sinks else 0
        peak = op.maximum(reduce("max", scores, [-1]), sink)
        powers, lost = (op.function("exp", op.subtract(x, peak)) for x in (scores, sink))
        return op.divide(powers, op.add(reduce("sum", powers, [-1]), lost))

    return shares_of


_MASKING = "mask_filter_value num_heads scale unidirectional"


@converts("com.microsoft.MultiHeadAttention", _MASKING)
def _multi_head_attention(source: Source) -> _Outputs:
    source.lacks(8, 9)
    heads, given = source.get("num_heads"), [source[n] for n in range(3)]
    widths = [x.shape[2] if x.rank == 3 else heads * x.shape[-1] for x in given]
    if bias := source.operand(3):
        parts = zip(given, move.split(bias, 0, widths), strict=True)
        given = [op.add(x, part) if x.rank == 3 else x for x, part in parts]
    queries, *new = (split_heads(x, heads) if x.rank == 3 else x for x in given)
    keys, values = map(_after, new, (source.operand(6), source.operand(7)))
    return (
        _masked(source, queries, keys, values, source.operand(4), source.operand(5)),
        keys,
        values,
    )


@converts(
    "com.microsoft.Attention",
    f"{_MASKING} qkv_hidden_sizes",
    do_rotary=(0,),
    past_present_share_buffer=(0,),
)
def _projected_attention(source: Source) -> _Outputs:
    projected = matmul(source.x, source[1])
    projected = op.add(projected, bias) if (bias := source.operand(2)) else projected
    return _self_attention(source, projected, *map(source.operand, (3, 4, 5)))


@converts("com.microsoft.QAttention", _MASKING, do_rotary=(0,), past_present_share_buffer=(0,))
def _quantized_attention(source: Source) -> _Outputs:
    total = integer_matmul(source.x, source[1], source.operand(6), source.operand(7))
    projected = op.add(
        op.multiply(op.cast(total, "float32"), unit_of(source[3], source[4])), source[2]
    )
    return _self_attention(source, projected, source.operand(5), source.operand(8), None)


def _self_attention(
    source: Source, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> _Outputs:
    widths = source.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    queries, *new = (
        split_heads(x, source.get("num_heads")) for x in move.split(projected, 2, widths)
    )
    earlier = [past and move.squeeze(move.cut(past, 0, n, 1), [0]) for n in range(2)]
    keys, values = map(_after, new, earlier)
    result = _masked(source, queries, keys, values, mask, bias)
    return (result, move.stack([keys, values], 0)) if source.wants(1) else (result,)


def _masked(
    source: Source,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    def adjust(scores: Tensor) -> Tensor:
        if mask is not None:
            is_seen = _seen(mask, scores.shape[0], scores.shape[3])
            scores = op.where(
                is_seen, scores, op.add(scores, source.get("mask_filter_value", -1e4))
            )
        scores = op.add(scores, op.cast(bias, scores.dtype)) if bias else scores
        past = keys.shape[2] - queries.shape[2]
        return (
            _causal_after(scores, sizes.maximum(past, 0))
            if source.get("unidirectional")
            else scores
        )

    return join_heads(attend(queries, keys, values, source.get("scale"), adjust))


def _seen(mask: Tensor, batch: Dim, length: Dim) -> Tensor:
    """The mask has flags, or else each sequence's end and then perhaps each one's start."""
    if mask.rank in (2, 3):
        return op.compare("gt", move.unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]), 0)
    if mask.rank != 1:
        raise Unsupported("its mask has four axes; give it two or three")
    places = move.positions(length, mask.dtype)
    is_seen = op.compare("lt", places, move.along(move.cut(mask, 0, 0, batch), 0, 4))
    if mask.shape[0] != 2 * batch:
        actions.require_equal(mask.shape[0], batch)
        return is_seen
    return op.where(
        is_seen, op.compare("ge", places, move.along(move.cut(mask, 0, batch, batch), 0, 4)), 0
    )
