"""A dump: a zip with a file for each task, and the samples and plugins that those need."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, ValidationError, model_validator

from tunefleet.core.conditions import Conditions
from tunefleet.core.limits import MAX_PLUGINS, MAX_READ_BYTES
from tunefleet.core.measurements import Outcome
from tunefleet.core.traces import TraceJson, is_trace
from tunefleet.errors import BadInput
from tunefleet.formats import zip_streams
from tunefleet.formats.zip_streams import Member
from tunefleet.protocol.fields import Label, Seconds, Source
from tunefleet.protocol.spec import SHA256, ToleranceSpec
from tunefleet.protocol.validation import describe_problem

_FORMAT, _MARK = "format", b"tunefleet dump 1\n"
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class DumpedTrial(BaseModel, ser_json_inf_nan="constants"):
    trace: TraceJson
    origin: Literal["user", "search"]
    outcome: Outcome
    error: Source | None
    relative_error: float | None
    absolute_error: float | None
    latency_s: _Positive | None
    anchor_ratio: _Positive | None
    is_anchor: bool
    space: Label | None
    decisions: dict[str, int]
    features: dict[str, float]
    finished_at: AwareDatetime

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = (self.latency_s, self.relative_error) if self.outcome == "ok" else (self.error,)
        if None in needed or not is_trace(self.trace):
            raise ValueError("it lacks its trace, its time or its error")
        return self


class DumpedPlugin(BaseModel, frozen=True):
    name: Label
    id: str = Field(pattern=SHA256)


class Setting(BaseModel):
    """What the tasks that one job verifies have in common."""

    device_class: Label
    kind: Literal["cpu", "cuda"]
    target: dict[str, Any]
    plugins: list[DumpedPlugin] = Field(max_length=MAX_PLUGINS)
    tolerance: ToleranceSpec
    build_timeout_s: Seconds
    run_timeout_s: Seconds


class DumpedTask(BaseModel, ser_json_inf_nan="constants"):
    name: Label
    setting: Setting
    workload: int
    """Its id where it was dumped, by which a `rival_of` names it."""
    module_json: Source
    argument_names: list[Label]
    conditions: Conditions
    trials: list[DumpedTrial]
    """The fastest first, and those that failed last."""

    @property
    def files(self) -> list[str]:
        return [
            *(each.id for each in self.setting.plugins),
            *filter(None, [self.conditions.inputs_blob]),
        ]


def write(tasks: Iterable[DumpedTask], content_of: Callable[[str], bytes]) -> Iterator[bytes]:
    def members() -> Iterator[Member]:
        yield Member(_FORMAT, len(_MARK), [_MARK])
        written: set[str] = set()
        for number, task in enumerate(tasks):
            files = {f"files/{key}": content_of(key) for key in task.files if key not in written}
            written.update(task.files)
            files[f"tasks/{number}.json"] = task.model_dump_json().encode()
            yield from (Member(n, len(c), [c], deflate=True) for n, c in files.items())

    return zip_streams.write(members())


class Dump:
    def __init__(self, archive: zipfile.ZipFile, label: str) -> None:
        self._archive, self._label = archive, label
        self.task_files = [name for name in archive.namelist() if name.startswith("tasks/")]

    def tasks(self) -> Iterator[DumpedTask]:
        for name in self.task_files:
            try:
                yield DumpedTask.model_validate_json(self.read(name))
            except ValidationError as error:
                raise self._damaged(
                    f"{name}: {describe_problem(error.errors()[0])[:200]}"
                ) from None

    def file(self, key: str) -> bytes:
        if hashlib.sha256(content := self.read(f"files/{key}")).hexdigest() != key:
            raise self._damaged(f"files/{key} has another checksum")
        return content

    def check(self) -> None:
        for key in {key for task in self.tasks() for key in task.files}:
            self.file(key)

    def read(self, name: str) -> bytes:
        try:
            if self._archive.getinfo(name).file_size > MAX_READ_BYTES:
                raise self._damaged(f"{name} is over the limit of {MAX_READ_BYTES >> 20} MiB")
            return self._archive.read(name)
        except KeyError:
            raise self._damaged(f"it lacks {name}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise self._damaged(f"{name}: {error}") from None

    def _damaged(self, cause: str) -> BadInput:
        return BadInput(
            f"{self._label} is damaged ({cause}); copy or dump it again. Nothing was loaded"
        )


@contextmanager
def opened(path: Path, label: str) -> Iterator[Dump]:
    refusal = BadInput(
        f"{label} is not a dump, or is cut short; give a file that `tunefleet dump` wrote. "
        "`tunefleet import` takes an export"
    )
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, IsADirectoryError, NotImplementedError):
        raise refusal from None
    except OSError as error:
        raise BadInput(f"{label} cannot be read ({error.strerror}); check the path") from None
    with archive:
        if _FORMAT not in archive.namelist():
            raise refusal
        if (dump := Dump(archive, label)).read(_FORMAT) != _MARK:
            raise BadInput(f"{label} is from a later tunefleet; upgrade this one")
        yield dump
