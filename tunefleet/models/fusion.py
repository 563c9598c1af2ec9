"""Groups a graph's nodes into kernels. Only a group's last node is read from outside it."""

from dataclasses import dataclass

from tunefleet.core.model_program import Writer
from tunefleet.models.attention_patterns import Attention, attention_from
from tunefleet.models.graph import Computed, Graph, Tensor, is_number
from tunefleet.models.primitives import caches
from tunefleet.models.primitives.few_bits import FewBits
from tunefleet.models.primitives.movement import axes_of, matching_axes

_LARGEST_GROUP = 24
_CORES = ("matmul", "window")
_VIEWS = ("transpose", "expand", "reshape")


@dataclass(eq=False)
class Group:
    nodes: list[Computed]
    core: Computed | None = None
    """Its convolution, matmul or pooling."""
    attention: Attention | None = None

    @property
    def writer(self) -> Writer | None:
        if self.attention:
            return "attention" if self.attention.for_cpu else None
        return "few_bits" if self.core and isinstance(self.core.detail, FewBits) else None

    @property
    def products(self) -> list[str]:
        """The ONNX names of those that it rounds, if it rounds any."""
        nodes = self.core, self.attention and self.attention.mix
        return [name for node in nodes if node for name in node.may_round]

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


_Owners = dict[Computed, Group]


def group_nodes(graph: Graph) -> list[Group]:
    """In an order in which they can run. A reshape that is in none costs nothing."""
    nodes = [node for node in graph.nodes if isinstance(node, Computed)]
    position = {node: number for number, node in enumerate(nodes)}
    owners: _Owners = {}
    for node in nodes:
        if node not in owners and (found := attention_from(node, position, owners, graph.for_cpu)):
            owners |= dict.fromkeys(found.nodes, Group(found.nodes, node, found))
    for node in nodes:
        if node.kind in _CORES and node not in owners:
            views = {view for x in node.inputs for view in _views_behind(x, node, owners)}
            group = Group([*sorted(views, key=position.__getitem__), node], node)
            group.nodes += _epilogue(node, position, owners)
            owners |= dict.fromkeys(group.nodes, group)
    for node in reversed(nodes):
        if node in owners:
            continue
        if (heavy := _epilogue_that_reads(node, owners)) and heavy.core:
            owners[node] = heavy
            heavy.nodes.insert(heavy.nodes.index(heavy.core) + 1, node)
            continue
        reader = _light_reader(node.output, owners)
        if node.kind != "reshape" or (reader and _joins_two(node, owners)):
            group = owners[node] = reader or Group([])
            group.nodes.insert(0, node)
    return sorted(set(owners.values()), key=lambda group: position[group.nodes[-1]])


def _views_behind(x: Tensor, core: Computed, owners: _Owners) -> list[Computed]:
    """What a matmul can do by reading in another order: a transpose, or any view of a cache."""
    chain: list[Computed] = []
    while core.name == "matmul" and x.only_user and isinstance(node := x.producer, Computed):
        if node.name not in _VIEWS or node in owners:
            break
        chain.append(node)
        x = node.inputs[0]
    return chain if caches.is_rows(x) else [n for n in chain[:1] if n.name == "transpose"]


def _epilogue(core: Computed, position: dict[Computed, int], owners: _Owners) -> list[Computed]:
    """The most elementwise nodes after the core that leave only one tensor to store."""
    follower = core.output.only_user
    if core.name == "matmul" and follower and (axes := axes_of(follower.output)):
        return [follower] if axes[-1] == core.output.rank - 1 and follower not in owners else []
    taken, best = [core], []
    waiting = set(core.output.users)
    while waiting and len(taken) < _LARGEST_GROUP and not taken[-1].output.escapes:
        node = min(waiting, key=position.__getitem__)
        if node in owners or node.kind != "elementwise" or node.output.shape != core.output.shape:
            break
        taken.append(node)
        waiting.remove(node)
        if not waiting:
            best = taken[1:]
        waiting |= set(node.output.users)
    return best


def _only_reader(tensor: Tensor, owners: _Owners) -> Group | None:
    readers = {owners.get(user) for user in tensor.users}
    return readers.pop() if len(readers) == 1 and not tensor.escapes else None


def _epilogue_that_reads(node: Computed, owners: _Owners) -> Group | None:
    """It can work out its other operands too, such as a residual that is stored in bytes."""
    tensor, group = node.output, _only_reader(node.output, owners)
    if not (group and group.core) or group.attention or node.kind != "elementwise":
        return None
    epilogue = group.nodes[group.nodes.index(group.core) + 1 :]
    fits = tensor.shape == group.core.output.shape and len(group.nodes) < _LARGEST_GROUP
    return group if fits and set(tensor.users) <= set(epilogue) else None


def _light_reader(tensor: Tensor, owners: _Owners) -> Group | None:
    """The group without a core that alone reads the tensor, if it has room."""
    reader = _only_reader(tensor, owners)
    return reader if reader and not reader.core and len(reader.nodes) < _LARGEST_GROUP else None


def _joins_two(reshape: Computed, owners: _Owners) -> bool:
    """Whether its source can join its reader's kernel, with no division in any index."""
    (x,) = reshape.inputs
    if not (x.only_user and isinstance(x.producer, Computed)) or x.producer in owners:
        return False
    runs = (x.shape[before] for before, _ in matching_axes(x.shape, reshape.output.shape))
    return all(sum(size != 1 for size in run) <= 1 for run in runs)
