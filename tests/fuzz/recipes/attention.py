"""Recipes for attention and rotary embeddings."""

import numpy as np

from tests.fuzz.graphs import FLAG
from tests.fuzz.recipes.book import recipe


def _sizes(g):
    """The batch, the keys' and the queries' heads, the new tokens, the past, and a head's size."""
    g.is_finite_only, shared = True, g.pick(1, 2)
    return g.pick(1, 2), shared, shared * g.pick(1, 3), g.pick(1, 3, 5), g.pick(0, 4), 16


def _floats(g, *shape):
    return g.input(shape, "float32", -1, 1)


@recipe("Attention")
def attention(g, name):
    batch, shared, heads, tokens, past, depth = _sizes(g)
    is_flat, settings = g.chance(), g.some(is_causal=FLAG, scale=(0.3,), softcap=(2.0,))
    operands = [
        _floats(g, *((batch, tokens, n * depth) if is_flat else (batch, n, tokens, depth)))
        for n in (heads, shared, shared)
    ]
    settings |= {"q_num_heads": heads, "kv_num_heads": shared} if is_flat else {}
    shape = *g.pick((), (batch, 1), (batch, heads)), tokens, past + tokens
    mask = g.pick(None, _floats(g, *shape), g.input(shape, "bool"))
    earlier = [_floats(g, batch, shared, past, depth) for _ in range(2 * bool(past))]
    outputs = g.pick(3, 3, 4) if past else 1
    settings |= g.some(qk_matmul_output_mode=(0, 3)) if outputs == 4 else {}
    g.add(name, *operands, mask, *earlier, outputs=outputs, **settings)


@recipe("RotaryEmbedding com.microsoft.RotaryEmbedding")
def rotary(g, name):
    batch, _, heads, tokens, _, depth = _sizes(g)
    x = _floats(g, *g.pick((batch, tokens, heads * depth), (batch, heads, tokens, depth)))
    settings = {"num_heads": heads} | g.some(interleaved=FLAG, rotary_embedding_dim=(8,))
    pairs, positions = (
        settings.get("rotary_embedding_dim", depth) // 2,
        g.input((batch, tokens), "int64", 0, 9),
    )
    if "." in name:
        positions = g.pick(positions, g.input((1,), "int64", 0, 4))
    elif g.chance():
        return g.add(name, x, *(_floats(g, batch, tokens, pairs) for _ in range(2)), **settings)
    tables = [g.operand((9, pairs), "float32", -1, 1) for _ in range(2)]
    return g.add(
        name, x, *([positions, *tables] if "." in name else [*tables, positions]), **settings
    )


@recipe("com.microsoft.GroupQueryAttention")
def group_query_attention(g, name):
    batch, shared, heads, tokens, past, depth = _sizes(g)
    batch, total = 1 if past and tokens > 1 else batch, past + tokens
    widths = g.pick([heads, shared, shared], [heads + 2 * shared])
    operands = [*(_floats(g, batch, tokens, n * depth) for n in widths), None, None][:3]
    room = past + g.pick(0, 0, 7)
    operands += [_floats(g, batch, shared, room, depth) for _ in range(2)]
    lasts = [total - 1, total - 1 - g.pick(0, 2) * (tokens == 1 and past > 0)][:batch]
    operands += [g.setting(lasts, "int32", 0.7), g.setting(total, "int32", 0.3)]
    settings = g.some(
        do_rotary=FLAG,
        rotary_interleaved=FLAG,
        scale=(0.3,),
        softcap=(2.0,),
        local_window_size=(2,),
        smooth_softmax=FLAG,
    )
    pairs = depth // 2
    operands += [
        g.operand((20, pairs), "float32", -1, 1) if settings.get("do_rotary") else None
        for _ in range(2)
    ]
    operands += [
        None,
        g.pick(None, _floats(g, batch, 1, tokens, total)),
        g.pick(None, _floats(g, heads)),
    ]
    present = g.pick(1, 3) if room > past else 3
    made = g.step(name, *operands, outputs=3, num_heads=heads, kv_num_heads=shared, **settings)
    for value in made[: 1 if room > past else present]:
        g.add("Neg", value)


def _mask(g, batch, tokens, length):
    flags = g.input(g.pick((batch, length), (batch, tokens, length)), "int32", 0, 2)
    return g.pick(None, flags, g.input((batch,), "int32", 1, length + 1))


@recipe("com.microsoft.MultiHeadAttention")
def multi_head_attention(g, name):
    batch, _, heads, tokens, past, depth = _sizes(g)
    operands = [_floats(g, batch, tokens, heads * depth) for _ in range(3)]
    operands += [
        g.pick(None, g.operand((3 * heads * depth,), "float32", -1, 1)),
        _mask(g, batch, tokens, past + tokens),
    ]
    operands += [g.pick(None, _floats(g, 1, heads, tokens, past + tokens))]
    operands += [_floats(g, batch, heads, past, depth) for _ in range(2 * bool(past))]
    settings = g.some(scale=(0.3,), unidirectional=FLAG, mask_filter_value=(-20.0,))
    g.add(name, *operands, outputs=3 if past else 1, num_heads=heads, **settings)


@recipe("com.microsoft.Attention com.microsoft.QAttention")
def projected_attention(g, name):
    batch, _, heads, tokens, past, depth = _sizes(g)
    width, mask = 3 * heads * depth, _mask(g, batch, tokens, past + tokens)
    earlier = _floats(g, 2, batch, heads, past, depth) if past else None
    bias, settings = (
        g.operand((width,), "float32", -1, 1),
        g.some(scale=(0.3,), unidirectional=FLAG),
    )
    if name.endswith("QAttention"):
        scales = [g.constant(np.float32(0.01)) for _ in range(2)]
        operands = [
            g.input((batch, tokens, 8), "uint8", 0, 100),
            g.operand((8, width), "int8", -60, 60),
        ]
        operands += [bias, *scales, mask, g.constant(np.uint8(50)), g.constant(np.int8(1)), earlier]
    else:
        operands = [
            _floats(g, batch, tokens, 8),
            g.operand((8, width), "float32", -0.5, 0.5),
            bias,
            mask,
            earlier,
        ]
    g.add(name, *operands, outputs=2 if past else 1, num_heads=heads, **settings)
