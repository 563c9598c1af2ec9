"""A Relax function as nodes and tensors, which are easier to group than its bindings."""

from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax, tirx

from tunefleet.compiler.bindings import bindings_of, operator_of
from tunefleet.compiler.host_tensors import as_array
from tunefleet.core import dtypes
from tunefleet.core.tensors import Array

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    var: Any = None
    constant: Array | None = None
    producer: "Node | None" = None
    users: list["Node"] = field(default_factory=list)
    escapes: bool = False
    """Whether it is a result, or is read by something that is no node."""

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(set(self.users)) == 1 and not self.escapes else None


@dataclass(eq=False)
class Node:
    """An operator from tensors of fixed shapes to one such tensor."""

    operator: str
    inputs: list[Tensor]
    output: Tensor
    attributes: Any
    numbers: list[Any] = field(default_factory=list)
    """The arguments that are no tensors, such as `clip`'s limits and a slice's lists."""


@dataclass
class Graph:
    nodes: list[Node]
    """Each after those that it reads."""
    folded: list[Tensor]
    """Variables that turned out to be constants."""


def read_graph(function: relax.Function) -> Graph:
    known = {var: tensor for var in function.params if (tensor := _tensor(var))}
    graph = Graph([], [])
    for binding in bindings_of(function):
        if output := _tensor(binding.var):
            known[binding.var] = output
        node = _node(binding.value, output, known) if output else None
        if node is None:
            _let_escape(binding.value, known)
        elif _fold(node):
            graph.folded.append(node.output)
        else:
            node.output.producer = node
            for tensor in node.inputs:
                tensor.users.append(node)
            graph.nodes.append(node)
    _let_escape(function.body.body, known)
    for node in list(graph.nodes):
        _spot_channel_shuffle(node, graph)
    return graph


def axes_of(permutation: Node) -> tuple[int, ...]:
    rank, axes = len(permutation.output.shape), permutation.attributes.axes
    return tuple(reversed(range(rank)) if axes is None else (int(axis) % rank for axis in axes))


def _tensor(value: Any) -> Tensor | None:
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    sizes, dtype = list(kind.shape.values), str(getattr(kind.dtype, "dtype", None))
    if dtype in dtypes.SUPPORTED and all(isinstance(n, tirx.IntImm) and n.value for n in sizes):
        return Tensor(tuple(map(int, sizes)), dtype, value)
    return None


def _node(value: Any, output: Tensor, known: dict[Any, Tensor]) -> Node | None:
    if (operator := operator_of(value)) is None:
        return None
    node = Node("reshape" if operator in RESHAPES else operator, [], output, value.attrs)
    arguments = value.args[0].fields if isinstance(value.args[0], relax.Tuple) else value.args
    for argument in arguments:
        if isinstance(argument, tvm.ir.GenericConst) and (tensor := _tensor(argument)):
            tensor.constant = as_array(argument.value)
            node.inputs.append(tensor)
        elif isinstance(argument, relax.Var) and argument in known:
            node.inputs.append(known[argument])
        elif isinstance(argument, tirx.IntImm | tirx.FloatImm):
            node.numbers.append(argument.value)
        elif isinstance(argument, relax.Tuple) and all(
            isinstance(item, tirx.IntImm) for item in argument.fields
        ):
            node.numbers.append([int(item) for item in argument.fields])
        elif not isinstance(argument, relax.ShapeExpr):
            return None
    return node if node.inputs else None


def _let_escape(value: Any, known: dict[Any, Tensor]) -> None:
    for var in relax.analysis.free_vars(value):
        if var in known:
            known[var].escapes = True


def _fold(node: Node) -> bool:
    """The importer reshapes and transposes some weights. TVM would compile a kernel for each."""
    if (source := node.inputs[0].constant) is not None:
        if node.operator == "reshape":
            node.output.constant = source.reshape(node.output.shape)
        elif node.operator == "permute_dims":
            node.output.constant = source.transpose(axes_of(node))
    return node.output.constant is not None


def _spot_channel_shuffle(swap: Node, graph: Graph) -> None:
    """As one node it works in any layout, while its two reshapes would need the plain one."""
    if swap.operator != "permute_dims" or axes_of(swap) != (0, 2, 1, 3, 4):
        return
    split, join = swap.inputs[0].producer, swap.output.only_user
    if not (split and join and split.operator == join.operator == "reshape"):
        return
    batch, groups, size, height, width = split.output.shape
    image = split.inputs[0]
    if split.output.only_user and image.shape == join.output.shape == (
        (batch, groups * size, height, width)
    ):
        image.users[image.users.index(split)] = join
        join.operator, join.inputs, join.numbers = "shuffle", [image], [groups]
        graph.nodes.remove(split)
        graph.nodes.remove(swap)
