"""Lowers a graph to a program, leaving open which implementation each call site gets."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from tunefleet.core import model_program as stored
from tunefleet.core.model_plan import Implementation, Layout, Plan, Site, Steps
from tunefleet.core.model_program import Block, Program, Step, Use
from tunefleet.core.ranges import FEW_ROWS
from tunefleet.models import kernels, precision, sizes
from tunefleet.models.catalogue import Catalogue, Entry, Task
from tunefleet.models.fusion import Group, group_nodes
from tunefleet.models.graph import (
    Action,
    Computed,
    Control,
    Graph,
    Node,
    Offer,
    Read,
    Routine,
    Tensor,
)
from tunefleet.models.numbering import Numbering
from tunefleet.models.sample_sizes import Point
from tunefleet.models.variants import Device, has_two_layouts, plausible_variants
from tunefleet.models.weights import WeightsFile

_STEPS_A_PROMPT = 16
_MOST_COUNTED_TURNS = 1000


@dataclass(frozen=True)
class Lowered:
    program: Program
    """It lacks its ports."""
    plan: Plan
    tasks: list[Task]


def lower(
    graph: Graph, weights: WeightsFile, smallest: Point, is_decoder: bool, device: Device
) -> Lowered:
    """The graph must be linked."""
    planner = _Planner(Numbering(weights), smallest, _STEPS_A_PROMPT if is_decoder else 1, device)
    main = planner.block(graph, 1)
    changes, catalogue, numbers = planner.layout_changes(), planner.catalogue, planner.numbers
    if not catalogue.tasks:
        # A job needs a task, even if its model only reshapes or sorts, or its tensors are empty.
        stand_in = kernels.write_layout_change(Tensor((1, 2, 2), "float32"), "channels_last")
        catalogue.add(stand_in, (), [({}, 1)])
    functions = catalogue.functions
    plan = Plan(
        sites=tuple(planner.sites),
        layout_changes={n: {k: name for k, (name, _) in c.items()} for n, c in changes.items()},
        other_calls=planner.other_twins,
        guessed_s=catalogue.guessed_s,
        gains_from_bfloat16=planner.gains_from_bfloat16,
        steps=planner.steps,
        written=tuple(name for name, function in functions.items() if function.writer),
    )
    program = Program(
        sizes=tuple(numbers.sizes),
        tensors=tuple(numbers.tensors),
        functions=functions,
        main=main,
        layout_changes={n: {k: use for k, (_, use) in c.items()} for n, c in changes.items()},
    )
    return Lowered(program, plan, catalogue.tasks)


class _Planner:
    def __init__(
        self, numbers: Numbering, smallest: Point, smallest_calls: int, device: Device
    ) -> None:
        self._device, self.steps = device, dict[str, Steps]()
        self.numbers, self._smallest, self._smallest_calls = numbers, smallest, smallest_calls
        self.catalogue = Catalogue()
        self.sites: list[Site] = []
        self.other_twins: Counter[str] = Counter()
        self.gains_from_bfloat16 = False

    def block(self, graph: Graph, calls: int) -> Block:
        parameters, groups = self.numbers.each(graph.parameters), group_nodes(graph)
        owners = {node: group for group in groups for node in group.nodes}
        self.gains_from_bfloat16 |= any(map(precision.gains_from_rounding, groups))
        plausible, steps = plausible_variants(groups, self._device), list[Step]()
        for node in graph.nodes:
            if not isinstance(node, Computed) or node not in owners:
                steps.append(self._step(node, calls))
            elif node is (group := owners[node]).nodes[-1]:
                is_read_plain = node.output.escapes or not owners.keys() >= {*node.output.users}
                steps.append(self._choice(group, plausible[group], is_read_plain, calls))
        results = self.numbers.each(graph.results)
        return Block(parameters=parameters, steps=tuple(steps), results=results)

    def layout_changes(self) -> dict[int, dict[Layout, tuple[str, Use]]]:
        """Each that some choice of implementations could need, with its task's name."""
        written = {s.output: {one.writes for one in s.implementations} for s in self.sites}
        wanted = {(s.output, "plain") for s in self.sites if s.needed_plain}
        for site in self.sites:
            for one in site.implementations:
                wanted.update(zip(site.inputs, one.reads, strict=True))
        changes: dict[int, dict[Layout, tuple[str, Use]]] = {}
        numbered = self.numbers.by_tensor.items()
        for (tensor, number), layout in itertools.product(numbered, get_args(Layout)):
            may_lack = written.get(number, {"plain"}) != {layout}
            if has_two_layouts(tensor) and (number, layout) in wanted and may_lack:
                kernel = kernels.write_layout_change(tensor, layout)
                (task,) = (entry := self.catalogue.add(kernel, (), [({}, 1)])).twins
                task.rivals = task.name
                changes.setdefault(number, {})[layout] = task.name, self._use(entry, kernel)
        return changes

    def _choice(
        self, group: Group, variants: list[kernels.Variant], is_read_plain: bool, calls: int
    ) -> stored.Choice:
        # Beside a written kernel, the others are there only in case it fails the check, or if it
        # makes too large an error.
        calls *= not any(x.writer and not (x.offer and x.offer.error) for x in variants)
        points: list[tuple[Point, int]] = [({}, calls)]
        if group.core and self._may_have_few_rows(group.core):
            points.append((self._smallest, calls * self._smallest_calls))
        uses, implementations, tasks = [], [], list[Task]()
        for variant in variants:
            read = enumerate(zip(group.inputs, variant.reads, strict=True))
            constants = tuple(n for n, (x, k) in read if x.constant is not None and k == "plain")
            kernel = kernels.write_kernel(group, variant)
            constants = tuple(sorted({*constants, *kernel.own_constants}))
            if kernel.writer:
                name = (entry := self.catalogue.add_written(kernel, constants)).name
            else:
                usual, *others = (entry := self.catalogue.add(kernel, constants, points)).twins
                tasks.append(usual)
                name, usual.rivals = usual.name, usual.rivals or tasks[0].rivals or usual.name
                for task in others:
                    task.rivals = task.rivals or task.name
                    self.other_twins[task.name] += 1
            uses.append(self._use(entry, kernel))
            implementations.append(self._implementation(name, group, variant, kernel))
        is_layer = (
            group.core and group.core.may_round and (group.core.offers or not group.attention)
        )
        self.sites.append(
            Site(
                inputs=self.numbers.each(group.inputs),
                output=self.numbers.tensor(group.output),
                implementations=tuple(implementations),
                needed_plain=is_read_plain,
                layer=group.core.origins[0] if group.core and is_layer else "",
            )
        )
        nodes = dict.fromkeys(name for node in group.nodes for name in node.origins)
        return stored.Choice(site=len(self.sites) - 1, uses=tuple(uses), nodes=tuple(nodes))

    def _implementation(
        self, name: str, group: Group, variant: kernels.Variant, kernel: kernels.Kernel
    ) -> Implementation:
        offer, own = variant.offer or Offer(), kernel.own_constants.items()
        rounds = group.products if variant.offer else []
        self.steps |= dict.fromkeys(rounds, offer.steps) if offer.steps else {}
        return Implementation(
            kernel=name,
            reads=variant.reads,
            writes=variant.writes,
            winograd_tile=variant.winograd_tile,
            rounds=tuple(rounds),
            rounds_to="int8" if offer.steps else "bf16",
            error=offer.error,
            rounded_weights=variant.rounded_weights,
            own_constants={place: self.numbers.constant(array) for place, array in own},
        )

    def _may_have_few_rows(self, core: Computed) -> bool:
        if core.kind != "matmul":
            return False
        rows = core.output.shape[-2]
        return sizes.value_at(rows, dict(self._smallest)) < FEW_ROWS <= sizes.usual(rows)

    def _use(self, entry: Entry, kernel: kernels.Kernel) -> Use:
        return Use(
            function=entry.name,
            shapes=tuple(map(self.numbers.extents, kernel.shapes)),
            sizes=self.numbers.extents(atom.size for atom in kernel.atoms),
        )

    def _step(self, node: Node, calls: int) -> Step:
        numbers = self.numbers
        inputs, outputs = numbers.each(node.inputs), numbers.each(node.outputs)
        match node:
            case Read():
                size = numbers.atom(node.atom)
                return stored.Read(inputs=(inputs[0],), position=node.position, size=size)
            case Routine():
                shapes = tuple(numbers.extents(x.shape) for x in (*node.inputs, *node.outputs))
                name = self.catalogue.add_routine(node.name, node.function).name
                use = Use(function=name, shapes=shapes)
                return stored.Call(use=use, inputs=inputs, outputs=outputs, nodes=node.origins)
            case Control(turn=None):
                first, second = (self.block(graph, calls) for graph in node.graphs)
                return stored.Branch(inputs=(inputs[0],), outputs=outputs, blocks=(first, second))
            case Control() if node.turn is not None:
                turns = max(1, min(sizes.usual(node.most_turns), _MOST_COUNTED_TURNS))
                return stored.Loop(
                    inputs=inputs,
                    outputs=outputs,
                    blocks=(self.block(node.graphs[0], calls * turns),),
                    turn=numbers.atom(node.turn),
                    most_turns=numbers.polynomial(node.most_turns),
                    has_condition=node.has_condition,
                )
            case Action():
                given, text = numbers.extents(node.sizes), node.text
                return stored.Action(
                    name=node.name,
                    inputs=inputs,
                    outputs=outputs,
                    sizes=given,
                    text=text,
                    nodes=node.origins,
                )
        return stored.Action(name=stored.RESHAPE, inputs=inputs, outputs=outputs)
