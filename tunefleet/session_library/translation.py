"""Turns a program whose kernels are all chosen into the steps of a session."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tunefleet.core.model_plan import Landmark, Layout
from tunefleet.core.model_program import (
    RESHAPE,
    Action,
    Block,
    Branch,
    Call,
    Extents,
    Loop,
    Polynomial,
    Program,
    Read,
    symbol_in,
)
from tunefleet.core.profiles import ListedCall
from tunefleet.session_library.memory import plan_memory
from tunefleet.session_library.tables import WEIGHTS, Step, Tables

_BOOKKEEPING = ("keep", "require", "check_values")


class Translated(NamedTuple):
    tables: Tables
    landmarks: list[Landmark]
    calls: list[ListedCall]


def translate(program: Program, symbols: Mapping[str, str]) -> Translated:
    translator = _Translator(program, symbols)
    translator.take_inputs()
    results = translator.block(program.main, is_main=True)
    translator.tables.results = [*zip(program.result_ports, results, strict=True)]
    return Translated(translator.tables, translator.landmarks, translator.calls)


class _Translator:
    def __init__(self, program: Program, symbols: Mapping[str, str]) -> None:
        self._program, self._symbols, self._owners = program, symbols, plan_memory(program)
        self.tables, self.landmarks, self.calls = Tables(), list[Landmark](), list[ListedCall]()
        self._values = {x: self.tables.variable() for x in program.main.parameters}
        """By tensor."""
        self._known: ChainMap[object, int] = ChainMap()
        """The values that are sure to have been worked out by now."""
        self._unchecked: list[str] = []
        self._read_only: set[int] = set()
        self._caches = {program.main.parameters[c.input]: n for n, c in enumerate(program.caches)}

    def take_inputs(self) -> None:
        """The caches come last, since a state gives them the sizes that the others have."""
        program, tables, origins = self._program, self.tables, dict[int, str]()
        for port, x in sorted(
            enumerate(program.main.parameters), key=lambda p: p[1] in self._caches
        ):
            stored = program.tensors[x]
            if (cache := self._caches.get(x)) is not None:
                shape = [
                    0 if n == program.caches[cache].axis else m for n, m in enumerate(stored.shape)
                ]
                operands = tables.integer(cache), tables.type(stored.dtype), *self._sizes(shape)
                tables.add("kept_input", *operands, into=self._values[x])
            for axis, size in enumerate(stored.shape):
                if (number := symbol_in(size)) is None:
                    continue
                symbol = program.sizes[number]
                if number in origins:
                    ends, cause = [self._size(size)] * 2, origins[number]
                else:
                    ends = [tables.integer(symbol.low), tables.integer(symbol.high)]
                    cause = "the model was tuned for" + f" {symbol.name} =" * bool(symbol.name)
                    origins[number] = f"axis {axis} of '{stored.name}' has the size"
                place = tables.integer(port), tables.integer(axis)
                value = tables.add("input_size", *place, *ends, tables.text(cause))
                self._known.setdefault(("size", number), value)

    def block(self, block: Block, is_main: bool = False) -> list[int]:
        """Returns the values of its results."""
        for step in block.steps:
            match step:
                case Call():
                    self._call(step)
                case Read():
                    operands = self._tensor(step.inputs[0]), self.tables.integer(step.position)
                    self._known["size", step.size] = self.tables.add("size_in", *operands)
                    continue
                case Action():
                    self._act(step)
                case Branch():
                    self._branch(step)
                case Loop():
                    self._loop(step)
                case _:
                    raise ValueError("a kernel has yet to be chosen")
            self._learn_sizes(step.outputs)
            if is_main:
                self._observe(step.outputs, step.layout if isinstance(step, Call) else "plain")
        return [*map(self._tensor, block.results)]

    def _call(self, call: Call) -> None:
        tables, shapes = self.tables, call.use.shapes
        for x in call.outputs:
            self._allocate(x, self._owners[x])
        tensors = map(self._viewed, (*call.inputs, *call.outputs), shapes)
        only_output = tables.integer(len(call.inputs) if len(call.outputs) == 1 else -1)
        kernel = tables.kernel(self._symbols[call.use.function])
        tables.add("call", kernel, only_output, *tensors, *(sizes := self._sizes(call.use.sizes)))
        self._list(call.use.function, call.nodes, sizes)
        self._unchecked += self._program.functions[call.use.function].tasks or [call.use.function]

    def _act(self, action: Action) -> None:
        tables, name = self.tables, action.name
        if name == RESHAPE:
            (source,), (x,) = action.inputs, action.outputs
            self._values[x] = self._viewed(source, self._program.tensors[x].shape)
            if source in self._read_only:
                self._read_only.add(x)
            return
        operands = [*map(self._tensor, action.inputs), *self._sizes(action.sizes)]
        operands.append(tables.text(action.text))
        match name:
            case "keep":
                pass
            case "top_k":
                tables.add(name, *(self._allocate(x, x) for x in action.outputs), *operands)
            case "draw":
                filled = self._allocate(action.outputs[0], action.outputs[0])
                tables.add(name, filled, tables.integer(tables.generators), *operands)
                tables.generators += 1
            case _:
                if name == "extend":
                    operands.insert(0, tables.integer(self._caches.get(action.inputs[0], -1)))
                results = self._variables(action.outputs)
                tables.add(name, *operands, into=results[0] if results else None)
        if name not in _BOOKKEEPING:
            self._list(name, action.nodes)

    def _list(self, kernel: str, nodes: tuple[str, ...], sizes: Sequence[int] = ()) -> None:
        """The step that was added last."""
        step = len(self.tables.steps) - 1
        self.calls.append(ListedCall(step=step, kernel=kernel, nodes=nodes, sizes=tuple(sizes)))

    def _branch(self, branch: Branch) -> None:
        tables, outputs = self.tables, self._variables(branch.outputs)
        jump = self._jump_unless(self._tensor(branch.inputs[0]))
        for block in branch.blocks:
            with self._inside():
                for result, output in zip(self.block(block), outputs, strict=True):
                    tables.add("duplicate", result, into=output)
            skip = self._jump_unless(tables.integer(0))
            self._land(jump)
            jump = skip
        self._land(jump)

    def _loop(self, loop: Loop) -> None:
        tables, (body,), count = self.tables, loop.blocks, len(loop.inputs)
        carried = [tables.add("duplicate", self._tensor(x)) for x in loop.inputs]
        upcoming = [tables.variable() for _ in carried]
        self._values |= zip(body.parameters, carried, strict=True)
        self._values |= zip(loop.outputs, carried, strict=False)
        stacks = []
        for x in loop.outputs[count:]:
            shape = [n if self._can_work_out(n) else 0 for n in self._program.tensors[x].shape[1:]]
            stacks.append(self._allocate(x, x, (0, *shape)))
        zero, limit = tables.integer(0), self._size(loop.most_turns)
        turn, start = tables.add("size_sum", zero, zero), tables.integer(len(tables.steps))
        exits = [self._jump_unless(tables.add("size_less", turn, limit))]
        exits += [self._jump_unless(carried[0])] if loop.has_condition else []
        with self._inside():
            self._known["size", loop.turn] = turn
            self._learn_sizes(body.parameters)
            results = self.block(body)
        for result, stack in zip(results[count:], stacks, strict=True):
            tables.add("append", result, into=stack)
        # A result may be another parameter, so none changes until all are copied.
        changed = [n for n in range(count) if results[n] != carried[n]]
        for n in changed:
            tables.add("duplicate", results[n], into=upcoming[n])
        for n in changed:
            tables.add("exchange", tables.integer(upcoming[n]), into=carried[n])
        tables.add("size_sum", turn, tables.integer(1), into=turn)
        tables.add("jump_unless", zero, start)
        for jump in exits:
            self._land(jump)

    def _observe(self, tensors: Iterable[int], layout: Layout) -> None:
        for x in tensors:
            if (name := self._program.tensors[x].name) and x not in self._read_only:
                self.tables.add(
                    "observe", self.tables.integer(len(self.landmarks)), self._tensor(x)
                )
                self.landmarks.append(
                    Landmark(value=name, layout=layout, kernels=tuple(self._unchecked))
                )
                self._unchecked = []

    def _tensor(self, x: int) -> int:
        return self._viewed(x, self._program.tensors[x].shape)

    def _viewed(self, x: int, shape: Extents) -> int:
        stored, tables = self._program.tensors[x], self.tables
        if stored.offset is not None:
            self._read_only.add(x)
            place = WEIGHTS, tables.integer(stored.offset), tables.type(stored.dtype)
            return self._once("weight", *place, *self._sizes(shape))
        if shape == stored.shape:
            return self._values[x]
        return self._once("reshape", self._values[x], *self._sizes(shape))

    def _allocate(self, x: int, owner: int, shape: Extents | None = None) -> int:
        stored, tables = self._program.tensors[x], self.tables
        (value,), sizes = self._variables([x]), self._sizes(shape or stored.shape)
        memory = tables.integer(self._values[owner])
        return tables.add("allocate", memory, tables.type(stored.dtype), *sizes, into=value)

    def _variables(self, tensors: Sequence[int]) -> list[int]:
        """One after another."""
        self._values |= {x: self.tables.variable() for x in tensors}
        return [self._values[x] for x in tensors]

    def _learn_sizes(self, tensors: Iterable[int]) -> None:
        for x in tensors:
            for axis, size in enumerate(self._program.tensors[x].shape):
                if (number := symbol_in(size)) is not None and not self._can_work_out(size):
                    operands = self._values[x], self.tables.integer(axis)
                    self._known["size", number] = self.tables.add("size_of", *operands)

    def _can_work_out(self, size: Polynomial) -> bool:
        return isinstance(size, int) or all(
            ("size", n) in self._known
            or (
                self._program.sizes[n].operation
                and all(map(self._can_work_out, self._program.sizes[n].operands))
            )
            for _, *numbers in size
            for n in numbers
        )

    def _sizes(self, sizes: Iterable[Polynomial]) -> list[int]:
        return [*map(self._size, sizes)]

    def _size(self, size: Polynomial) -> int:
        if isinstance(size, int):
            return self.tables.integer(size)
        terms = []
        for factor, *numbers in size:
            parts = [*map(self._atom, numbers)]
            parts += [self.tables.integer(factor)] * (factor != 1 or not parts)
            terms.append(functools.reduce(functools.partial(self._once, "size_product"), parts))
        return functools.reduce(functools.partial(self._once, "size_sum"), terms)

    def _atom(self, number: int) -> int:
        if ("size", number) not in self._known and (size := self._program.sizes[number]).operation:
            self._known["size", number] = self._once(
                f"size_{size.operation}", *self._sizes(size.operands)
            )
        return self._known["size", number]

    def _once(self, action: str, *operands: int) -> int:
        if (key := (action, operands)) not in self._known:
            self._known[key] = self.tables.add(action, *operands)
        return self._known[key]

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """A block that may not run, or may run again."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _jump_unless(self, condition: int) -> Step:
        self.tables.add("jump_unless", condition)
        return self.tables.steps[-1]

    def _land(self, jump: Step) -> None:
        jump.operands.append(self.tables.integer(len(self.tables.steps)))
