"""Recurrent layers: one matmul for all the inputs, and then a loop over time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tunefleet.models.graph import Tensor
from tunefleet.models.operators.registry import OPERATORS, convert_as, converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.actions import Turn
from tunefleet.models.primitives.reductions import matmul
from tunefleet.models.sizes import Dim

_COMMON = "activation_alpha activation_beta activations clip hidden_size layout"
_DIRECTIONS = ("forward", "reverse", "bidirectional")
_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_SETTINGS = {
    **dict.fromkeys(("Affine", "HardSigmoid", "ScaledTanh"), ("alpha", "beta")),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
}

_Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Direction:
    source: Source
    number: int
    activations: list[_Activation]

    def own(self, position: int, axis: int = 0) -> Tensor | None:
        operand = self.source.operand(position)
        return operand and move.take_one(operand, axis, self.number)

    @property
    def width(self) -> Dim:
        return self.source[2].shape[2]

    def gates(self, x: Tensor) -> list[Tensor]:
        return move.split(x, x.rank - 1, [self.width] * int(x.shape[-1] // self.width))  # type: ignore[arg-type]

    def product(self, state: Tensor, first: int, count: int) -> list[Tensor]:
        """With the recurrent weights of some gates."""
        weights = move.cut(
            move.take_one(self.source[2], 0, self.number), 0, first * self.width, count * self.width
        )
        return self.gates(matmul(state, move.swap(weights)))

    def activated(self, number: int, x: Tensor) -> Tensor:
        if (limit := self.source.get("clip")) is not None:
            x = op.minimum(op.maximum(x, -limit), limit)
        return self.activations[number](x)

    @property
    def biases(self) -> list[Tensor]:
        """Those of the inputs' gates, and then those of the state's."""
        given, count = self.own(3), self.source[2].shape[1]
        given = given or move.filled([2 * count], 0, self.source.x.dtype)
        return move.split(given, 0, [count, count])


def _plain(layer: _Direction, given: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    return [layer.activated(0, op.add(given[0], layer.product(state[0], 0, 1)[0]))]


def _gated(layer: _Direction, given: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    (hidden,), bias = state, layer.gates(layer.biases[1])
    is_linear = layer.source.get("linear_before_reset")
    products = layer.product(hidden, 0, 3 if is_linear else 2)
    update, reset = (
        layer.activated(0, op.add(given[n], op.add(products[n], bias[n]))) for n in range(2)
    )
    if is_linear:
        recalled = op.multiply(reset, op.add(products[2], bias[2]))
    else:
        recalled = op.add(layer.product(op.multiply(reset, hidden), 2, 1)[0], bias[2])
    new = layer.activated(1, op.add(given[2], recalled))
    return [op.add(op.multiply(op.subtract(1, update), new), op.multiply(update, hidden))]


def _long_short_term(layer: _Direction, given: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    (hidden, cell), peepholes = state, layer.own(7)
    sums = [*map(op.add, given, layer.product(hidden, 0, 4))]

    def gate(number: int, seen: Tensor) -> Tensor:
        total = sums[number]
        return layer.activated(
            0,
            op.add(total, op.multiply(layer.gates(peepholes)[number], seen))
            if peepholes
            else total,
        )

    admitted = gate(0, cell)
    kept = op.subtract(1, admitted) if layer.source.get("input_forget") else gate(2, cell)
    cell = op.add(op.multiply(kept, cell), op.multiply(admitted, layer.activated(1, sums[3])))
    return [op.multiply(gate(1, cell), layer.activations[2](cell)), cell]


_CELLS = {"RNN": _plain, "GRU": _gated, "LSTM": _long_short_term}


@converts("RNN", _COMMON, direction=_DIRECTIONS)
@converts("GRU", f"{_COMMON} linear_before_reset", direction=_DIRECTIONS)
@converts("LSTM", f"{_COMMON} input_forget", direction=_DIRECTIONS)
def _recurrent(source: Source) -> tuple[Tensor, ...]:
    defaults, direction = _ACTIVATIONS[source.node.op_type], source.get("direction", "forward")
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = [*_activations(source, source.get("activations") or defaults * len(backward))]
    runs = [
        _run(_Direction(source, n, activations[n * len(defaults) :]), is_backward)
        for n, is_backward in enumerate(backward)
    ]
    every, *last = (
        move.stack(parts, int(n == 0)) for n, parts in enumerate(zip(*runs, strict=True))
    )
    if source.get("layout"):
        return move.transpose(every, [2, 0, 1, 3]), *(move.swap(x, 0, 1) for x in last)
    return every, *last


def _run(layer: _Direction, is_backward: bool) -> list[Tensor]:
    """The hidden state at every time, and then each part of the last state."""
    source, kind = layer.source, layer.source.node.op_type
    is_batch_first, lengths = bool(source.get("layout")), source.operand(4)
    x = move.swap(source.x, 0, 1) if is_batch_first else source.x
    (length, batch, depth), (bias, other) = x.shape, layer.biases
    weights = move.swap(move.take_one(source[1], 0, layer.number))
    rows = matmul(move.reshape(x, [length * batch, depth]), weights)
    rows = op.add(rows, bias if kind == "GRU" else op.add(bias, other))
    inputs = move.reshape(rows, [length, batch, rows.shape[1]])
    zeros = move.filled([batch, layer.width], 0, x.dtype)
    initial = [
        layer.own(n, int(is_batch_first)) or zeros for n in ((5, 6) if kind == "LSTM" else (5,))
    ]

    def turn(number: Dim, state: list[Tensor]) -> Turn:
        time = length - 1 - number if is_backward else number
        new = _CELLS[kind](layer, layer.gates(move.take_one(inputs, 0, time)), state)
        if lengths is None:
            return Turn(new, new[:1])
        is_live = _is_before(time, lengths)
        return Turn(
            [op.where(is_live, *pair) for pair in zip(new, state, strict=True)],
            [op.where(is_live, new[0], 0)],
        )

    done = actions.loop(length, initial, turn)
    last = [op.where(_is_before(0, lengths), x, 0) if lengths else x for x in done.carried]
    return [move.flip(done.scanned[0], 0) if is_backward else done.scanned[0], *last]


def _is_before(time: Dim, lengths: Tensor) -> Tensor:
    return op.compare("lt", move.from_sizes(time, lengths.dtype), move.unsqueeze(lengths, [1]))


def _activations(source: Source, names: list[str]) -> Iterator[_Activation]:
    """Those that have settings take the next ones from the node's lists."""
    lists = {key: [*source.get(f"activation_{key}", [])] for key in ("alpha", "beta")}
    known = {name.lower(): name for name in (*OPERATORS, *_SETTINGS)}
    for name in (known[name.lower()] for name in names):
        settings = {key: lists[key].pop(0) for key in _SETTINGS.get(name, ()) if lists[key]}
        yield partial(_activated, source, name, settings)


def _activated(source: Source, name: str, settings: dict[str, float], x: Tensor) -> Tensor:
    alpha, beta = settings.get("alpha", 0), settings.get("beta", 0)
    if name == "Affine":
        return op.add(op.multiply(x, alpha), beta)
    if name == "ScaledTanh":
        return op.multiply(op.function("tanh", op.multiply(x, beta)), alpha)
    return convert_as(name, source, x, **settings)


@converts("ReverseSequence", "batch_axis time_axis")
def _reverse_sequence(source: Source) -> Tensor:
    x, time = source.x, source.get("time_axis", 0)
    lengths, places = (
        move.along(source[1], 1 - time, 2),
        move.along(move.positions(x.shape[time]), time, 2),
    )
    mirrored = op.where(
        op.compare("lt", places, lengths), op.subtract(op.subtract(lengths, 1), places), places
    )
    spread = move.expand(move.reshape(mirrored, [*x.shape[:2], *[1] * (x.rank - 2)]), x.shape)
    return convert_as("GatherElements", source, x, spread, axis=time)
