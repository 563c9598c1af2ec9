"""Groups a graph's nodes into kernels. Only a group's last node is read from outside it."""

from dataclasses import dataclass

from tunefleet.core import dtypes
from tunefleet.models import elementwise, reductions, windows
from tunefleet.models.graph import Graph, Node, Tensor, axes_of

_LARGEST_GROUP = 24


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    core: Node | None = None
    """Its convolution, matmul or pooling."""

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def inputs(self) -> list[Tensor]:
        """The kernel's parameters, the core's first. Single numbers become part of its code."""
        inside = {node.output for node in self.nodes}
        read = dict.fromkeys(tensor for node in self.nodes for tensor in node.inputs)
        return [
            tensor
            for tensor in read
            if tensor not in inside
            and (not is_number(tensor) or (self.core is not None and tensor in self.core.inputs))
        ]


def is_number(tensor: Tensor) -> bool:
    """Not a float 0 in a product: TVM would make the product 0, even that of a NaN."""
    if tensor.constant is None or tensor.constant.size != 1:
        return False
    is_factor = any(user.operator in ("multiply", "divide") for user in tensor.users)
    return not (is_factor and tensor.dtype in dtypes.FLOATS and tensor.constant.item() == 0)


def group_nodes(graph: Graph) -> list[Group]:
    """In an order in which they can run. Nodes that fit no group are left to TVM."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    owners: dict[Node, Group] = {}
    for node in graph.nodes:
        if windows.is_convolution(node) or windows.is_pool(node) or reductions.is_matmul(node):
            group = Group([*_transposes(node, owners), node], node)
            group.nodes += _epilogue(node, position, owners)
            owners |= dict.fromkeys(group.nodes, group)
    for node in reversed(graph.nodes):
        if node not in owners and _is_light(node):
            group = owners[node] = _light_reader(node.output, owners) or Group([])
            group.nodes.insert(0, node)
    return sorted(set(owners.values()), key=lambda group: position[group.nodes[-1]])


def _is_light(node: Node) -> bool:
    kinds = elementwise.is_elementwise, elementwise.is_movement, reductions.is_reduction
    return bool(node.output.shape) and any(is_kind(node) for is_kind in kinds)


def _transposes(core: Node, owners: dict[Node, Group]) -> list[Node]:
    """Those that a matmul can do by reading in another order."""
    sources = dict.fromkeys(x.producer for x in core.inputs if x.only_user is core)
    return [
        node
        for node in sources
        if core.operator == "matmul"
        and node is not None
        and node.operator == "permute_dims"
        and node not in owners
    ]


def _epilogue(core: Node, position: dict[Node, int], owners: dict[Node, Group]) -> list[Node]:
    """The most elementwise nodes after the core that leave only one tensor to store."""
    follower = core.output.only_user
    if core.operator == "matmul" and follower and follower.operator == "permute_dims":
        keeps_rows = axes_of(follower)[-1] == len(core.output.shape) - 1
        return [follower] if keeps_rows else []
    taken, best = [core], []
    waiting = set(core.output.users)
    while waiting and len(taken) < _LARGEST_GROUP and not taken[-1].output.escapes:
        node = min(waiting, key=position.__getitem__)
        fits = elementwise.is_elementwise(node) and node.output.shape == core.output.shape
        if node in owners or not fits:
            break
        taken.append(node)
        waiting.remove(node)
        if not waiting:
            best = taken[1:]
        waiting |= set(node.output.users)
    return best


def _light_reader(tensor: Tensor, owners: dict[Node, Group]) -> Group | None:
    """The group without a core that alone reads the tensor, if it has room."""
    readers = {owners.get(user) for user in tensor.users}
    reader = readers.pop() if len(readers) == 1 and not tensor.escapes else None
    return reader if reader and not reader.core and len(reader.nodes) < _LARGEST_GROUP else None
