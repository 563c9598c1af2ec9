"""Reads two exports, and finds what they have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tunefleet.core import model_files
from tunefleet.core.conditions import Conditions
from tunefleet.core.libraries import PACKED_ENTRY, Library
from tunefleet.core.profiles import Profile
from tunefleet.core.signatures import Argument
from tunefleet.errors import BadInput
from tunefleet.formats.result_files import RESULT
from tunefleet.formats.shared_libraries import has_entry
from tunefleet.formats.uploads import read_whole
from tunefleet.protocol.comparisons import Side
from tunefleet.protocol.validation import describe_problem


class _Packed(BaseModel):
    shape: tuple[int, ...]
    dtype: str


class Kernel(BaseModel):
    name: str
    file: str
    arguments: tuple[Argument, ...]
    constants: list[str]
    conditions: Conditions | None = None
    """The first release did not write them."""
    packed: list[_Packed] = []

    @property
    def types(self) -> tuple[object, ...]:
        return tuple((each.shape, each.dtype, each.role) for each in self.arguments)


class _Task(BaseModel):
    name: str
    device_class: str
    target: dict[str, Any]
    chosen: bool | None = None


class ModelInput(BaseModel):
    name: str
    shape: list[Any]
    dtype: str


class _Model(BaseModel):
    inputs: list[ModelInput] = []


class _Result(BaseModel):
    name: str
    tasks: list[_Task]
    kernels: list[Kernel]
    model: _Model | None


@dataclass(frozen=True)
class Export:
    label: str
    folder: Path
    result: _Result

    @property
    def device(self) -> _Task:
        """All of a job's tasks have the same one."""
        return self.result.tasks[0]

    @property
    def kernels(self) -> list[Kernel]:
        """Without the implementations that lost to a rival."""
        beaten = {task.name for task in self.result.tasks if task.chosen is False}
        return [kernel for kernel in self.result.kernels if kernel.name not in beaten]

    def library(self, kernel: Kernel) -> Library:
        content = read_whole(self.folder / Path(kernel.file).name)
        # A library for ranges of sizes packs nothing, though the kernels that it follows did.
        packed = kernel.packed if has_entry(content, PACKED_ENTRY) else []
        return Library(
            content, tuple(Argument(name="packed", role="input", **dict(x)) for x in packed)
        )

    def usual_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those that its model was profiled at."""
        path = self.folder / model_files.PROFILE
        try:
            return (
                dict(Profile.model_validate_json(read_whole(path)).input_shapes)
                if path.exists()
                else {}
            )
        except ValidationError:
            raise BadInput(f"{path} is damaged; export its job again") from None


def read(side: Side) -> Export:
    if not (path := side.folder / RESULT).is_file():
        raise BadInput(
            f"{side.label} has no {RESULT}; give a job's id, or the folder of its export"
        )
    try:
        result = _Result.model_validate_json(read_whole(path))
    except ValidationError as error:
        cause = describe_problem(error.errors()[0])[:200]
        raise BadInput(f"{path} is not that of an export ({cause}); export its job again") from None
    if not result.tasks:
        raise BadInput(f"{path} has no tasks; export its job again")
    return Export(side.label, side.folder, result)


def pairs(first: Sequence[Kernel], second: Sequence[Kernel]) -> Iterator[tuple[Kernel, Kernel]]:
    """Those with equal arguments: by name, and then the only ones that are left with those."""
    ours, theirs = list(first), list(second)
    for by_name in (True, False):
        for kernel in list(ours):
            fitting = [each for each in theirs if each.types == kernel.types]
            if by_name:
                fitting = [each for each in fitting if each.name == kernel.name]
            is_alone = by_name or sum(each.types == kernel.types for each in ours) == 1
            if is_alone and len(fitting) == 1:
                ours.remove(kernel)
                theirs.remove(fitting[0])
                yield kernel, fitting[0]
