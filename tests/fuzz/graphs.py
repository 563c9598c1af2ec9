"""Builds a small random ONNX graph, together with the inputs that it is tried on."""

import random
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_models import unoptimised

FEEDS = ("normal", "wide", "tied", "special", "uniform")
"""Kinds of input. The job itself is given the first as its sample, and never sees the others."""
SPECIAL_FEEDS = ("special", "uniform")
FLOATS = ("float32",) * 6 + ("float64", "float16")
SIGNED = (*FLOATS, "int32", "int64")
NUMBERS = (*SIGNED, "int8", "uint8")
ANY = (*NUMBERS, "bool")
FLAG = (0, 1)
LARGEST = 2**63 - 1

_SIZES = (1, 2, 3, 3, 4, 5, 5, 7, 8, 9, 13, 17)
_MOST_ELEMENTS = 3000


@dataclass
class Value:
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    is_exact: bool = True
    """Whether every right implementation gives it the same bits."""

    @property
    def rank(self):
        return len(self.shape)


@dataclass
class Graph:
    rng: random.Random
    opset: int
    nodes: list = field(default_factory=list)
    feeds: dict = field(default_factory=lambda: {kind: {} for kind in FEEDS})
    weights: list = field(default_factory=list)
    results: list = field(default_factory=list)
    is_finite_only: bool = False
    """Set by a recipe whose operator has no defined result for a NaN or an infinity."""
    last: Value | None = None

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def between(self, low, high):
        return self.rng.randint(low, high)

    def some(self, **options):
        """Attributes: each is left out, or has one of its values."""
        return {name: self.pick(*values) for name, values in options.items() if self.chance(0.65)}

    def since(self, opset, **options):
        return self.some(**options) if self.opset >= opset else {}

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.rng.sample(range(rank), self.between(1, rank))
        return [axis - rank * (self.opset >= 11 and self.chance()) for axis in chosen]

    def shape(self, rank):
        while np.prod(shape := tuple(self.pick(*_SIZES) for _ in range(rank))) > _MOST_ELEMENTS:
            pass
        return shape

    def broadcastable(self, shape):
        return tuple(self.pick(size, size, 1) for size in shape[self.between(0, len(shape)) :])

    def cuts(self, size):
        """Up to three sizes that add up to it."""
        ends = sorted(self.rng.sample(range(1, size), min(size - 1, 2)))
        return np.diff([0, *ends, size]).tolist()

    def tensor(self, dtypes=FLOATS, ranks=(1, 2, 3, 4), exact=False):
        """The latest result if it fits, or else a new input.

        An operator that jumps, or magnifies rounding, asks for an exact one.
        """
        x = self.last
        if x and x.dtype in dtypes and x.rank in ranks and (x.is_exact or not exact):
            return x
        return self.input(self.shape(self.pick(*ranks)), self.pick(*dtypes))

    def input(self, shape, dtype, low=None, high=None):
        return self.fed({kind: self._draw(kind, shape, dtype, low, high) for kind in FEEDS})

    def fed(self, arrays):
        name = f"x{len(self.feeds['normal'])}"
        for kind, array in arrays.items():
            self.feeds[kind][name] = array
        return Value(name, array.shape, str(array.dtype))

    def operand(self, shape, dtype, low=None, high=None):
        """An input, or a weight."""
        if self.chance():
            return self.input(shape, dtype, low, high)
        return self.constant(self._draw(self.pick("normal", "tied"), shape, dtype, low, high))

    def setting(self, values, dtype="int64", varying=0.15):
        """These very values: mostly stored, but sometimes as an input."""
        array = np.array(values, dtype)
        is_fed = array.size and self.chance(varying)
        return self.fed(dict.fromkeys(FEEDS, array)) if is_fed else self.constant(array)

    def constant(self, array):
        array = np.asarray(array)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return Value(self.weights[-1].name, array.shape, str(array.dtype))

    def step(self, operator, *inputs, outputs=1, **attributes):
        """A node whose outputs only other nodes read."""
        domain, _, operator = operator.rpartition(".")
        names = [f"{operator}{len(self.nodes)}_{n}" for n in range(outputs)]
        operands = [x.name if x else "" for x in inputs]
        while operands and not operands[-1]:
            operands.pop()
        name = f"node{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, operands, names, name, domain=domain, **attributes)
        )
        is_exact = all(x.is_exact for x in inputs if x)
        return [Value(name, is_exact=is_exact) for name in names]

    def add(self, operator, *inputs, exact=False, **attributes):
        """A node whose outputs are results. An exact one does no rounding of its own."""
        made = self.step(operator, *inputs, **attributes)
        read = {name for node in self.nodes for name in node.input}
        self.results = [x for x in self.results if x.name not in read or self.chance(0.2)] + made
        session = unoptimised(self.model())
        runs = [session.run([x.name for x in made], self.feeds[kind]) for kind in FEEDS]
        for value, array in zip(made, runs[0], strict=True):
            value.shape, value.dtype = array.shape, str(array.dtype)
            value.is_exact &= exact
        varies = operator in ("Compress", "NonMaxSuppression", "NonZero", "Unique")
        is_usable = not varies and 0 < runs[0][0].size <= _MOST_ELEMENTS
        self.last = made[0] if is_usable else None
        return made[0]

    def move(self, operator, *inputs, **attributes):
        return self.add(operator, *inputs, **attributes, exact=True)

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, tensor_type(array.dtype), array.shape)
            for name, array in self.feeds["normal"].items()
        ]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in self.results]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _draw(self, kind, shape, dtype, low, high):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        if dtype == "bool":
            return np.asarray(rng.random(shape) < 0.5)
        if np.dtype(dtype).kind != "f":
            reach = 100 if kind == "wide" else 6
            least = -reach * (np.dtype(dtype).kind == "i") if low is None else low
            return rng.integers(least, reach if high is None else high, shape, dtype)
        if low is not None:
            return rng.uniform(low, high, shape).astype(dtype)
        values = rng.normal(0, 12 if kind == "wide" else 1, shape)
        if kind == "tied":
            values = np.round(values * 2) / 2
        elif kind == "special":
            odd = rng.choice([np.nan, np.nan, np.inf, -np.inf, 0], shape)
            values = np.where(rng.random(shape) < self.pick(0.02, 0.3), odd, values)
        elif kind == "uniform":
            values = np.full(shape, self.pick(0, 0, -np.inf, np.inf, np.nan))
        return np.asarray(values, dtype)


def tensor_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
