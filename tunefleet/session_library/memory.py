"""Lets a tensor take over the memory of one that nothing reads any more."""

import math
from collections.abc import Iterator

from tunefleet.core import dtypes
from tunefleet.core.model_program import (
    RESHAPE,
    Action,
    Block,
    Call,
    Choice,
    Program,
    Step,
    blocks_of,
)


def plan_memory(program: Program) -> dict[int, int]:
    """For each output of a kernel, the first tensor that had its memory."""
    planner = _Planner(program)
    planner.block(program.main)
    return planner.owners


class _Planner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.owners: dict[int, int] = {}
        self._capacities: dict[int, int] = {}
        self._free: list[int] = []
        """The last was used last, and is the likeliest to be in the caches."""

    def block(self, block: Block) -> None:
        """A block inside it reads its tensors for as long as that block's step takes."""
        sources: dict[int, int] = {}
        last_reads: dict[int, int] = {}
        for position, step in enumerate(block.steps):
            if isinstance(step, Call):
                sources |= {tensor: tensor for tensor in step.outputs}
                last_reads |= dict.fromkeys(step.outputs, position)
            elif isinstance(step, Action) and step.name == RESHAPE and step.inputs[0] in sources:
                sources[step.outputs[0]] = sources[step.inputs[0]]
            last_reads |= {sources[x]: position for x in _read_by(step) if x in sources}
        last_reads |= {sources[x]: len(block.steps) for x in block.results if x in sources}
        ending: dict[int, list[int]] = {}
        for tensor, position in last_reads.items():
            ending.setdefault(position, []).append(tensor)
        for position, step in enumerate(block.steps):
            for tensor in step.outputs if isinstance(step, Call) else ():
                self._take(tensor)
            for inner in blocks_of(step):
                self.block(inner)
            self._free += [self.owners[tensor] for tensor in ending.get(position, ())]
        self._free += [self.owners[tensor] for tensor in ending.get(len(block.steps), ())]

    def _take(self, tensor: int) -> None:
        stored = self._program.tensors[tensor]
        size = math.prod(map(self._program.usual, stored.shape)) * dtypes.item_size(stored.dtype)

        def misfit(owner: int) -> tuple[bool, int]:
            return self._capacities[owner] < size, abs(self._capacities[owner] - size)

        owner = self.owners[tensor] = min(reversed(self._free), key=misfit, default=tensor)
        if owner != tensor:
            self._free.remove(owner)
        self._capacities[owner] = max(size, self._capacities.get(owner, 0))


def _read_by(step: Step) -> Iterator[int]:
    assert not isinstance(step, Choice)
    yield from step.inputs
    for block in blocks_of(step):
        yield from block.results
        for inner in block.steps:
            yield from _read_by(inner)
