"""A model's distinct kernels, and the tasks that tune them.

A task has fixed shapes. A kernel whose sizes vary takes its tiles from its twins: the tasks that
it becomes at a few of those sizes.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.signatures import bind_variables
from tunefleet.core import dtypes
from tunefleet.core.model_program import Function, Writer
from tunefleet.core.ranges import SizeRange
from tunefleet.models import sizes
from tunefleet.models.kernels import Kernel
from tunefleet.models.sample_sizes import Point

_GUESSED_FLOPS = 5e10
_GUESSED_BYTES_PER_S = 1e10
_SLIGHTEST_S = 1e-7
"""Less than this, such as the arithmetic on a shape, is not worth a search."""


@dataclass(eq=False)
class Task:
    name: str
    function: tirx.PrimFunc
    constants: tuple[int, ...]
    guessed_s: float
    calls: int = 0
    """If it is chosen wherever it can be."""
    rivals: str = ""
    """Equal for the implementations of one operator."""
    can_be_tuned: bool = True


@dataclass(eq=False)
class Entry:
    name: str
    function: tirx.PrimFunc
    constants: tuple[int, ...] = ()
    ranges: tuple[tuple[int, int], ...] = ()
    twins: dict[Task, tuple[int, ...]] = field(default_factory=dict)
    """The usual one is first."""
    writer: Writer | None = None


class Catalogue:
    def __init__(self) -> None:
        self._tasks: dict[object, Task] = {}
        self._entries: dict[object, Entry] = {}
        self._distinct: dict[int, list[tirx.PrimFunc]] = {}

    def add(
        self, kernel: Kernel, constants: tuple[int, ...], points: Sequence[tuple[Point, int]]
    ) -> Entry:
        """Each point comes with the number of calls at those sizes. The usual one is first."""
        twins: dict[Task, tuple[int, ...]] = {}
        for point, calls in points:
            task, values = self._twin(kernel, constants, point)
            task.calls += 0 if task in twins else calls
            twins.setdefault(task, values)
        ranges, usual = tuple((atom.low, atom.high) for atom in kernel.atoms), next(iter(twins))
        key = self._identity(kernel.function), constants, ranges, *twins.items()
        if key not in self._entries:
            name = self._unused(f"{usual.name}_ranged") if ranges else usual.name
            self._entries[key] = Entry(name, kernel.function, constants, ranges, twins)
        return self._entries[key]

    def add_written(self, kernel: Kernel, constants: tuple[int, ...]) -> Entry:
        """It has no task."""
        ranges = tuple((atom.low, atom.high) for atom in kernel.atoms)
        if (key := (self._identity(kernel.function), constants, ranges)) not in self._entries:
            name = self._unused(_name_at(kernel, {}))
            self._entries[key] = Entry(name, kernel.function, constants, ranges, {}, kernel.writer)
        return self._entries[key]

    def add_routine(self, name: str, function: tirx.PrimFunc) -> Entry:
        if (key := self._identity(function)) not in self._entries:
            self._entries[key] = Entry(self._unused(name), function)
        return self._entries[key]

    @property
    def guessed_s(self) -> dict[str, float]:
        """A kernel that is written has no rival to be weighed against."""
        written = {entry.name: 0.0 for entry in self._entries.values() if entry.writer}
        return written | {task.name: task.guessed_s for task in self._tasks.values()}

    @property
    def tasks(self) -> list[Task]:
        """Those to tune. A model that has only slight ones gets those."""
        able = [task for task in self._tasks.values() if task.can_be_tuned]
        return [task for task in able if task.guessed_s >= _SLIGHTEST_S] or able

    @property
    def functions(self) -> dict[str, Function]:
        tuned = set(self.tasks)
        return {entry.name: _stored(entry, tuned) for entry in self._entries.values()}

    def _twin(
        self, kernel: Kernel, constants: tuple[int, ...], point: Point
    ) -> tuple[Task, tuple[int, ...]]:
        known, function = dict(point), kernel.function
        values = tuple(sizes.value_at(atom.size, known) for atom in kernel.atoms)
        extents = (sizes.value_at(size, known) for shape in kernel.shapes for size in shape)
        if is_empty := min(extents) <= 0:
            # It will not be tuned, but TVM would fail on a division by such a size.
            values = tuple(value or 1 for value in values)
        if values:
            variables = list(function.params)[-len(values) :]
            function = bind_variables(function, dict(zip(variables, values, strict=True)))
        if (key := (self._identity(function), constants)) not in self._tasks:
            name = self._unused(_name_at(kernel, point))
            self._tasks[key] = Task(name, function, constants, _guess_s(function))
        task = self._tasks[key]
        task.can_be_tuned &= not is_empty
        return task, values

    def _identity(self, function: tirx.PrimFunc) -> tuple[int, int]:
        alike = self._distinct.setdefault(digest := tvm_ffi.structural_hash(function), [])
        for number, other in enumerate(alike):
            if tvm_ffi.structural_equal(other, function):
                return digest, number
        alike.append(function)
        return digest, len(alike) - 1

    def _unused(self, name: str) -> str:
        taken = {t.name for t in self._tasks.values()} | {e.name for e in self._entries.values()}
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        return next(each for each in names if each not in taken)


def _name_at(kernel: Kernel, point: Point) -> str:
    shape = "x".join(str(sizes.value_at(size, dict(point))) for size in kernel.output)
    return f"{kernel.stem}_{shape or 1}".replace("-", "")


def _stored(entry: Entry, tuned: Collection[Task]) -> Function:
    text = tvm.ir.save_json(tvm.IRModule({"main": entry.function}))
    are_lengths = all(low >= 0 for low, _ in entry.ranges)
    if not (are_lengths and (entry.writer or (entry.ranges and next(iter(entry.twins)) in tuned))):
        return Function(module_json=text, constants=entry.constants)
    return Function(
        module_json=text,
        constants=entry.constants,
        ranges=tuple(
            SizeRange(min=low, max=min(high, sizes.LARGEST)) for low, high in entry.ranges
        ),
        tasks={task.name: values for task, values in entry.twins.items() if task in tuned},
        writer=entry.writer,
    )


def _guess_s(function: tirx.PrimFunc) -> float:
    try:
        flops = max(s_tir.analysis.estimate_tir_flops(function.body), 0)
    except Exception:
        flops = 0
    flops /= max((dtypes.IN_A_WORD.get(str(x.dtype), 1) for x in function.params[:-1]), default=1)
    size = sum(
        math.prod(map(int, each.shape)) * dtypes.item_size(str(each.dtype))
        for each in function.params
    )
    return float(flops / _GUESSED_FLOPS + size / _GUESSED_BYTES_PER_S)
