"""Recipes for loops, recurrent layers, Fourier transforms and random numbers."""

import numpy as np
import onnx.parser

from tests.fuzz.graphs import FLAG, SIGNED
from tests.fuzz.recipes.book import recipe

_GATES = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}


@recipe("RNN GRU LSTM")
def recurrent(g, name):
    g.is_finite_only = True
    (length, batch, depth), width, (gates, functions) = g.shape(3), g.between(1, 9), _GATES[name]
    settings = g.some(direction=("forward", "reverse", "bidirectional"), clip=(0.7,))
    count = 1 + (settings.get("direction") == "bidirectional")
    if g.chance(0.3):
        names = [
            g.pick("Tanh", "Softsign", "HardSigmoid", "ScaledTanh")
            for _ in range(count * functions)
        ]
        settings |= {
            "activations": names,
            "activation_alpha": [0.3] * len(names),
            "activation_beta": [0.6] * len(names),
        }
    settings |= g.some(
        **{"GRU": {"linear_before_reset": FLAG}, "LSTM": {"input_forget": FLAG}}.get(name, {})
    )

    def weights(*shape):
        return g.operand((count, *shape), "float32", -0.5, 0.5)

    optional = [
        weights(2 * gates * width),
        g.input((batch,), "int32", 1, length + 1),
        weights(batch, width),
    ]
    optional += [weights(batch, width), weights(3 * width)] * (name == "LSTM")
    operands = (
        g.input((length, batch, depth), "float32", -2, 2),
        weights(gates * width, depth),
        weights(gates * width, width),
    )
    g.add(
        name,
        *operands,
        *(x if g.chance() else None for x in optional),
        outputs=2 + (name == "LSTM"),
        hidden_size=width,
        **settings,
    )


@recipe("ReverseSequence")
def reverse_sequence(g, name):
    x, time = g.tensor(SIGNED, (2, 3)), g.pick(0, 1)
    lengths = g.operand((x.shape[1 - time],), "int64", 1, x.shape[time] + 1)
    g.move(name, x, lengths, time_axis=time, batch_axis=1 - time)


@recipe("Loop")
def loop(g, name):
    x = g.tensor(("float32",), (2,))
    body = onnx.parser.parse_graph(
        f"""turn (int64 i, bool go, float[A,B] seen)
            => (bool again, float[C,D] more, float shown) {{
            half = Sin ({x.name})
            more = {g.pick("Concat <axis = 0>", "Sub")} (seen, half)
            shown = ReduceL1 <keepdims = 0> (half)
            last = Constant <value = int64 {{2}}> ()
            again = {g.pick("Less (i, last)", "Identity (go)")}
        }}"""
    )
    g.add(name, g.operand((), "int64", 1, 6), g.setting(True, "bool"), x, outputs=2, body=body)


@recipe("Scan")
def scan(g, name):
    x = g.tensor(("float32",), (2,))
    body = onnx.parser.parse_graph(
        "turn (float[N] sum, float[N] row) => (float[N] more, float[N] shown) "
        "{ more = Add (sum, row) shown = Mul (sum, row) }"
    )
    settings = g.some(
        scan_input_axes=([0], [1]),
        scan_input_directions=([0], [1]),
        scan_output_axes=([0], [1]),
        scan_output_directions=([0], [1]),
    )
    start = g.operand((x.shape[1 - settings.get("scan_input_axes", [0])[0]],), "float32")
    g.add(name, start, x, outputs=2, body=body, num_scan_inputs=1, **settings)


@recipe("DFT")
def fourier(g, name):
    g.is_finite_only = True
    settings, axis = g.some(inverse=FLAG, onesided=FLAG), g.pick(1, 2)
    parts = 1 + settings.get("inverse", 0) if settings.get("onesided") else g.pick(1, 2)
    x, length = (
        g.input((*g.shape(3), parts), "float32", -1, 1),
        g.pick(None, g.setting(g.between(2, 17))),
    )
    if g.opset < 20:
        return g.add(name, x, length, axis=axis, **settings)
    return g.add(name, x, length, g.setting(axis), **settings)


@recipe("STFT")
def short_time_fourier(g, name):
    g.is_finite_only = True
    x, length = g.input((g.pick(1, 2), g.between(20, 60), 1), "float32", -1, 1), g.between(2, 16)
    window = g.pick(None, g.operand((length,), "float32", 0, 1))
    g.add(name, x, g.setting(g.between(1, 9)), window, g.setting(length), **g.some(onesided=FLAG))


@recipe("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random_numbers(g, name):
    x, ends = g.tensor(("float32",)), ("mean", "scale") if "Normal" in name else ("low", "high")
    settings = g.some(**dict(zip(ends, ((0.5,), (3.0,)), strict=True)), dtype=(1, 11))
    operands, shape = ([x], {}) if "Like" in name else ([], {"shape": x.shape})
    g.is_finite_only = True
    g.add(name, *operands, seed=float(g.between(1, 99)), **settings, **shape)


@recipe("Bernoulli")
def bernoulli(g, name):
    """As many that are certain as are impossible, since onnxruntime has the two the wrong way."""
    chances = g.setting(np.arange(2 * g.between(1, 5)) % 2, "float32", 1)
    (drawn,) = g.step(name, chances, seed=1.0, **g.some(dtype=(1, 9)))
    g.add("ReduceL1", *g.step("Cast", drawn, to=1))


@recipe("Multinomial")
def multinomial(g, name):
    g.is_finite_only = True
    logits = g.input(g.shape(2), "float32", -2, 2)
    g.add(name, logits, seed=float(g.between(1, 99)), **g.some(dtype=(6, 7), sample_size=(3,)))
