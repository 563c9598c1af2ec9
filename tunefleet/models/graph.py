"""A model as tensors, and the nodes that compute them. Primitives add to the open graph."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from tvm import tirx

from tunefleet.core import dtypes, tensors
from tunefleet.core.model_plan import Steps
from tunefleet.core.tensors import Array
from tunefleet.models.formulas import Formula, Stages
from tunefleet.models.sizes import Atom, Dim, Shape, follows_inputs

_NEVER_MULTIPLY = re.compile(
    "add|subtract|maximum|minimum|clip|where|eq|[lg][te]|pad|expand|concat"
)


class Unsupported(Exception):
    """A form of an operator that is not known to come out right. It says why, and what to do."""


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    constant: Array | None = None
    known: Array | None = None
    """For a few integers worked out from shapes: each as a size, or None where it is none."""
    name: str = ""
    """That of a value in the ONNX file's main graph which has these elements, in this order."""
    is_data: bool = False
    """Whether a single number stays out of a kernel's code, so that layers can share the kernel."""
    quantised: "Quantised | None" = field(default=None, repr=False)
    """The bytes that it was made from, if it was."""
    producer: "Node | None" = field(default=None, repr=False)
    users: list["Computed"] = field(default_factory=list, repr=False)
    escapes: bool = False
    """Whether it is a result, or is read by something that joins no kernel."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def only_user(self) -> "Computed | None":
        return self.users[0] if len(set(self.users)) == 1 and not self.escapes else None


@dataclass(frozen=True)
class Quantised:
    steps: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None
    """That along which the scale and the zero point vary, if they do."""


@dataclass(eq=False)
class Node:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    origins: tuple[str, ...] = field(default=(), kw_only=True)
    """The ONNX nodes that it stands for, or is a part of."""


Kind = Literal["elementwise", "movement", "reshape", "reduction", "matmul", "window"]
Write = Callable[[list[Formula], Stages], Formula]


@dataclass(eq=False)
class Computed(Node):
    """A node with a formula, so that it can join others in a kernel."""

    kind: Kind
    write: Write
    copies: int = 1
    """How often its formula writes out that of an operand."""
    detail: Any = None
    """Axes that are transposed or reduced, an element's formula, a `Convolution` or a `FewBits`."""
    may_round: list[str] = field(default_factory=list)
    """For a product that may be given fewer bits, the names of its result in the ONNX file."""
    offers: list["Offer"] = field(default_factory=list)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True)
class Offer:
    """A way to round a product's operands: to these bytes, or else to bfloat16."""

    steps: Steps | None = None
    error: float = 0


@dataclass(eq=False)
class Routine(Node):
    """A kernel written as loops. It takes its inputs and then its outputs, and is not tuned."""

    function: tirx.PrimFunc


@dataclass(eq=False)
class Action(Node):
    """As `model_program.Action`. One without outputs is a check."""

    sizes: Shape = ()
    text: str = ""


@dataclass(eq=False)
class Read(Node):
    position: int
    atom: Atom


@dataclass(eq=False)
class Control(Node):
    """A branch between two graphs, or a loop over one, as in `model_program`."""

    graphs: list["Graph"]
    turn: Atom | None = None
    most_turns: Dim = 0
    has_condition: bool = False


@dataclass(eq=False)
class Graph:
    parameters: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """Each after those that it reads."""
    results: list[Tensor] = field(default_factory=list)
    remembered: dict[Any, Any] = field(default_factory=dict)
    """Work that need not be done again, here or in a graph inside this one."""
    place: str = "the model"
    """Names the ONNX node that is being converted, for errors at run time."""
    origins: tuple[str, ...] = ()
    """For the nodes that are added next."""
    for_cpu: bool = True
    """If so, some kernels are written and not tuned."""
    expected: list[tuple[Dim, Dim]] = field(default_factory=list)
    """Pairs of sizes that are equal in ordinary use."""


_open: ContextVar[Graph] = ContextVar("graph")


def current() -> Graph:
    return _open.get()


@contextmanager
def opened(parameters: Sequence[Tensor] = (), for_cpu: bool = True) -> Iterator[Graph]:
    """One inside another is for the same device."""
    outer = _open.get(Graph(for_cpu=for_cpu))
    graph = Graph(
        [*parameters], [], [], dict(outer.remembered), outer.place, outer.origins, outer.for_cpu
    )
    token = _open.set(graph)
    try:
        yield graph
    finally:
        _open.reset(token)


def emit(node: Node) -> list[Tensor]:
    for tensor in (*node.inputs, *node.outputs):
        if tensor.dtype not in dtypes.SUPPORTED:
            raise Unsupported(
                f"it works on {tensor.dtype}; use one of {', '.join(dtypes.SUPPORTED)}"
            )
    for tensor in node.outputs:
        tensor.producer = node
    node.origins = current().origins
    current().nodes.append(node)
    return node.outputs


def compute(
    name: str,
    kind: Kind,
    shape: Sequence[Dim],
    dtype: str,
    inputs: Sequence[Tensor],
    write: Write,
    copies: int = 1,
    detail: Any = None,
) -> Tensor:
    """The result of a new node. If it is empty, there is nothing to compute."""
    if 0 in shape and all(isinstance(size, int) for size in shape):
        return constant(np.zeros(np.array(shape), tensors.numpy_type(dtype)))
    output = Tensor(tuple(shape), dtype)
    return emit(Computed(name, [*inputs], [output], kind, write, copies, detail))[0]


def constant(values: Any, dtype: str | None = None) -> Tensor:
    with np.errstate(all="ignore"):
        array = np.asarray(values, dtype and tensors.numpy_type(dtype))
    return Tensor(array.shape, str(array.dtype), array)


def is_number(tensor: Tensor) -> bool:
    """Not a float 0 in a product: TVM would make the product 0, even that of a NaN."""
    if tensor.constant is None or tensor.constant.size != 1 or tensor.is_data:
        return False
    is_factor = not all(_NEVER_MULTIPLY.fullmatch(user.name) for user in tensor.users)
    return not (is_factor and tensor.is_float and tensor.constant.item() == 0)


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """Itself, and those at any depth inside it."""
    yield graph
    for node in graph.nodes:
        for inner in node.graphs if isinstance(node, Control) else ():
            yield from graphs_in(inner)


def link(main: Graph) -> None:
    """Drops the nodes that nothing needs, and notes who reads each tensor."""
    for tensor in _prune(main):
        tensor.users, tensor.escapes = [], False
    for graph in graphs_in(main):
        own = {tensor for node in graph.nodes for tensor in node.outputs}
        for node in graph.nodes:
            for tensor in node.inputs:
                if isinstance(node, Computed):
                    tensor.users.append(node)
                tensor.escapes |= not isinstance(node, Computed) or tensor not in own
        for tensor in graph.results:
            tensor.escapes = True


def _prune(graph: Graph) -> set[Tensor]:
    """Returns every tensor that is read."""
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if not node.outputs or _may_set_a_size(node) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
            needed.update(*map(_prune, node.graphs if isinstance(node, Control) else ()))
    graph.nodes = kept[::-1]
    return needed


def _may_set_a_size(node: Node) -> bool:
    """Others may need that size, though none reads the node's result."""
    extents = (size for x in node.outputs for size in x.shape)
    return isinstance(node, Action | Control) and not all(map(follows_inputs, extents))
