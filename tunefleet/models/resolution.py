"""Gives each call site of a program its implementation, with the layouts that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunefleet.core.model_plan import WEIGHTS, Layout, Plan
from tunefleet.core.model_program import Block, Call, Choice, Program, Step, StoredTensor, blocks_of
from tunefleet.core.tensors import Array, to_bfloat16
from tunefleet.models import weights
from tunefleet.models.primitives import winograd
from tunefleet.models.weights import WeightsFile
from tunefleet.protocol.steps import ModelChoice

_Held = dict[tuple[int, Layout], int]
"""The tensor that holds another's elements in a layout."""


@dataclass(frozen=True)
class Resolved:
    program: Program
    """It has no `Choice` left."""
    constants: dict[int, Array]
    """By tensor, in mapped files. They stand in for the program's offsets."""


def resolve(choice: ModelChoice) -> Resolved | None:
    """None for a model that the first release stored. Transformed weights go beside the others."""
    if (program := Program.read(choice.module_json)) is None:
        return None
    constants = weights.constants_of(program, choice.weights)
    with WeightsFile(choice.weights.with_name("transformed.weights")) as transformed:
        resolver = _Resolver(program, choice.plan, choice.choices, constants, transformed)
        changed = {"main": resolver.block(program.main, {}), "tensors": tuple(resolver.tensors)}
    return Resolved(program.model_copy(update=changed), resolver.constants)


class _Resolver:
    def __init__(
        self,
        program: Program,
        plan: Plan,
        choices: Sequence[int],
        constants: dict[int, Array],
        transformed: WeightsFile,
    ) -> None:
        self._changes, self._plan, self._choices = program.layout_changes, plan, choices
        self.tensors, self.constants, self._transformed = [*program.tensors], constants, transformed
        self._rounded: dict[int, int] = {}

    def block(self, block: Block, outer: _Held) -> Block:
        held, steps = dict(outer), list[Step]()
        for step in block.steps:
            if isinstance(step, Choice):
                self._call(step, held, steps)
            elif inner := blocks_of(step):
                blocks = tuple(self.block(each, held) for each in inner)
                steps.append(step.model_copy(update={"blocks": blocks}))
            else:
                steps.append(step)
        return block.model_copy(update={"steps": tuple(steps)})

    def _call(self, choice: Choice, held: _Held, steps: list[Step]) -> None:
        site, number = self._plan.sites[choice.site], self._choices[choice.site]
        chosen, output = site.implementations[number], site.output
        wanted = zip(site.inputs, chosen.reads, strict=True)
        inputs = [self._in_layout(*each, held, steps) for each in wanted]
        for place, tensor in sorted(chosen.own_constants.items()):
            inputs[place : place + 1] = [tensor]
        if tile := chosen.winograd_tile:
            array = winograd.transform_weights(self.constants[inputs[WEIGHTS]], tile)
            inputs[WEIGHTS] = self._new_constant(array)
        for place in chosen.rounded_weights:
            if (given := inputs[place]) not in self._rounded:
                self._rounded[given] = self._new_constant(to_bfloat16(self.constants[given]))
            inputs[place] = self._rounded[given]
        if chosen.writes != "plain" and "plain" in self._changes.get(output, {}):
            output = self._new(self.tensors[output])
        else:
            held[site.output, "plain"] = output
        held[site.output, chosen.writes] = output
        use, layout = choice.uses[number], chosen.writes
        steps.append(
            Call(use=use, inputs=(*inputs,), outputs=(output,), layout=layout, nodes=choice.nodes)
        )
        if site.needed_plain:
            self._in_layout(site.output, "plain", held, steps)

    def _in_layout(self, tensor: int, layout: Layout, held: _Held, steps: list[Step]) -> int:
        """The plain form keeps the tensor's number, under which all other steps read it."""
        if (tensor, layout) in held:
            return held[tensor, layout]
        source = held.get((tensor, "channels_last"), tensor)
        change = self._changes.get(tensor, {}).get(layout)
        if change is None or (layout == "plain" and source == tensor):
            return source
        unnamed = self.tensors[tensor].model_copy(update={"name": "", "offset": None})
        target = held[tensor, layout] = tensor if layout == "plain" else self._new(unnamed)
        held.setdefault((tensor, "plain"), tensor)
        steps.append(Call(use=change, inputs=(source,), outputs=(target,), layout=layout))
        return target

    def _new_constant(self, array: Array) -> int:
        number = self._new(StoredTensor(shape=array.shape, dtype=str(array.dtype)))
        self.constants[number] = self._transformed.keep(array)
        return number

    def _new(self, tensor: StoredTensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1
