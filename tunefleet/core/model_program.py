"""A lowered model: its kernels, and the steps that call them. It names its weights.

Tensors and sizes go by number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tunefleet.core.model_plan import Layout
from tunefleet.core.ranges import SizeRange

Operation = Literal["floordiv", "min", "max", "broadcast"]
OPERATIONS: dict[Operation, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}

Writer = Literal["attention", "bytes", "few_bits", "joined_rows", "winograd", "words"]
"""The kernels whose loops are written for each CPU, and not searched for."""

IS_ATTENTION, LOGITS = "tunefleet_attention", "logits"
"""The attribute of a GPU's kernel that is two products and a softmax, and the softmax's input."""

RESHAPE = "reshape"
"""The action whose result shares its input's memory."""

_IN_STOCK_TVM = (RESHAPE, "nonzero", "top_k", "unique", "keep", "require", "check_indices")
"""It does without the checks."""
_OBSTACLES = {"draw": "random numbers", "check_values": "an input that decides how it is built"}

Polynomial = int | tuple[tuple[int, ...], ...]
"""Each term is a factor, and then the numbers of the sizes that it multiplies."""
Extents = tuple[Polynomial, ...]


class Port(BaseModel, frozen=True):
    """An input or an output. A sequence has no shape, and a size that varies is None."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


class StoredSize(BaseModel, frozen=True):
    """One with no operation is set by `Read`, by `Loop`, or by the first tensor that has it."""

    usual: int
    operation: Operation | None = None
    operands: Extents = ()
    name: str = ""
    low: int
    high: int


class StoredTensor(BaseModel, frozen=True):
    shape: Extents
    dtype: str
    offset: int | None = None
    """A constant's, in the file of weights."""
    name: str = ""
    """That of the value in the ONNX file's main graph, if there is one."""


class Function(BaseModel, frozen=True):
    """A kernel. Without sizes, it is the task of its own name, if there is one."""

    module_json: str
    constants: tuple[int, ...] = ()
    ranges: tuple[SizeRange, ...] = ()
    """Of its last parameters."""
    tasks: dict[str, tuple[int, ...]] = {}
    """The values of those parameters that make it each task. The usual ones are first."""
    writer: Writer | None = None


class Use(BaseModel, frozen=True):
    function: str
    shapes: tuple[Extents, ...]
    """As which it takes its inputs, and then its outputs."""
    sizes: Extents = ()


class Choice(BaseModel, frozen=True):
    """One of a plan's sites, which becomes a `Call` and any changes of layout."""

    kind: Literal["choice"] = "choice"
    site: int
    uses: tuple[Use, ...]
    nodes: tuple[str, ...] = ()
    """The names of the ONNX nodes behind it."""


class Call(BaseModel, frozen=True):
    kind: Literal["call"] = "call"
    use: Use
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    layout: Layout = "plain"
    """Of its outputs."""
    nodes: tuple[str, ...] = ()


class Action(BaseModel, frozen=True):
    """Work that a session does itself. `session_library/c` describes each, under its name."""

    kind: Literal["action"] = "action"
    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    sizes: Extents = ()
    text: str = ""
    nodes: tuple[str, ...] = ()


class Read(BaseModel, frozen=True):
    """Sets a size to an element of a tensor."""

    kind: Literal["read"] = "read"
    inputs: tuple[int]
    position: int
    size: int


class Block(BaseModel, frozen=True):
    parameters: tuple[int, ...] = ()
    steps: tuple["Step", ...]
    results: tuple[int, ...]


class Branch(BaseModel, frozen=True):
    """Runs its first block if its input is true, and otherwise its second."""

    kind: Literal["branch"] = "branch"
    inputs: tuple[int]
    outputs: tuple[int, ...]
    blocks: tuple[Block, Block]


class Loop(BaseModel, frozen=True):
    """Its block's first results are its next parameters. Its others are stacked."""

    kind: Literal["loop"] = "loop"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: tuple[Block]
    turn: int
    most_turns: Polynomial
    has_condition: bool
    """If so, it stops once its first parameter is false."""


Step = Annotated[Choice | Call | Action | Read | Branch | Loop, Field(discriminator="kind")]


class Cache(BaseModel, frozen=True):
    """An output that is an input with more rows. Both go by their places among the ports."""

    input: int
    output: int
    axis: int


class Program(BaseModel, frozen=True):
    sizes: tuple[StoredSize, ...]
    tensors: tuple[StoredTensor, ...]
    functions: dict[str, Function]
    main: Block
    layout_changes: dict[int, dict[Layout, Use]]
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    result_ports: tuple[int, ...] = ()
    """The output that each result belongs to. A sequence has any number."""
    caches: tuple[Cache, ...] = ()
    metadata: dict[str, Any] = {}
    """What the ONNX file says of itself, under onnxruntime's names."""

    @classmethod
    def read(cls, stored: bytes) -> "Program | None":
        """None for what the first release stored, which is a Relax module."""
        return cls.model_validate_json(stored) if stored.startswith(b'{"sizes":') else None

    @property
    def obstacle(self) -> str | None:
        """What it has that only a session can run on a CPU, and so not stock TVM."""
        has_ranges = any(None in (port.shape or ()) for port in self.inputs)
        return "ranges of sizes" if has_ranges else self._obstacle_anywhere

    @property
    def obstacle_on_a_gpu(self) -> str | None:
        """TVM has these only in Python, and leaves their results on the host."""
        names = {step.name for step in steps_in(self.main) if isinstance(step, Action)}
        if names & {"nonzero", "unique"}:
            return "a NonZero, a Unique or a Compress"
        return self._obstacle_anywhere

    @property
    def _obstacle_anywhere(self) -> str | None:
        for step in steps_in(self.main):
            if isinstance(step, Loop):
                return "a loop"
            if isinstance(step, Action) and step.name not in _IN_STOCK_TVM:
                return _OBSTACLES.get(step.name, "a cache of keys and values")
            if (
                isinstance(step, Action)
                and step.name == "top_k"
                and not isinstance(step.sizes[1], int)
            ):
                return "a TopK whose K varies"
        return None

    def ranges_of(self, tensor: int) -> list[int | dict[str, int]]:
        """An input's shape, as a job gives it."""
        return [
            self.usual(size)
            if (n := symbol_in(size)) is None
            else {"min": self.sizes[n].low, "max": self.sizes[n].high}
            for size in self.tensors[tensor].shape
        ]

    def usual(self, size: Polynomial) -> int:
        if isinstance(size, int):
            return size
        return sum(math.prod((self.sizes[n].usual for n in ns), start=f) for f, *ns in size)


def blocks_of(step: Step) -> Sequence[Block]:
    return step.blocks if isinstance(step, Branch | Loop) else ()


def steps_in(block: Block) -> Iterator[Step]:
    """At any depth."""
    for step in block.steps:
        yield step
        for inner in blocks_of(step):
            yield from steps_in(inner)


def symbol_in(size: Polynomial) -> int | None:
    """The number of a size, if that is all there is to it."""
    if isinstance(size, int) or len(size) > 1:
        return None
    factor, *numbers = size[0]
    return numbers[0] if factor == len(numbers) == 1 else None
