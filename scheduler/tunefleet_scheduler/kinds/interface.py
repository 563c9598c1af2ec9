"""All that depends on what a job asks for, in the order of the job's life."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sqlalchemy.orm import Session

from tunefleet.protocol.views import ModelView, TaskView
from tunefleet.service.children.handle import Child
from tunefleet_db.tables import Job, Link

_GAIN_HALVES_AFTER = 16
"""Trials. The more a task has had, the less the next one is likely to gain."""
_LEAST_ROOM = 0.03


def effort(link: Link) -> float:
    """What has been spent on it, for `gains` to divide by. It starts at 1."""
    return 1 + link.trials_reserved / _GAIN_HALVES_AFTER


def room_s(link: Link, seconds: float) -> float | None:
    """What the device's limit leaves to save. A little always, since that was measured too."""
    limit = link.task.limit
    return limit and max(seconds - limit.seconds, _LEAST_ROOM * seconds)


@dataclass(frozen=True)
class Exports:
    """What a job exports beside its kernels and their records."""

    files: dict[str, bytes] = field(default_factory=dict)
    facts: dict[str, dict[str, object]] = field(default_factory=dict)
    """Added to the objects of these names in `result.json`."""
    write: Callable[[Child, Path], dict[str, Path]] = lambda _child, _folder: {}
    """Makes the files that need TVM, in a temporary folder, once the session has ended."""
    blobs: dict[str, str] = field(default_factory=dict)
    """Large files, by their blobs' keys. They are streamed."""
    replaces: frozenset[Link] = frozenset()
    """The links whose own libraries one of these stands in for."""


class JobKind(Protocol):
    def reuse(self, session: Session, earlier: Job) -> None:
        """Its links have just been given an earlier job's results, which are still the best."""

    def prepare(self, session: Session) -> None:
        """Take the next step of what goes on beside the search. It may end the job."""

    def needs_reference(self, link: Link) -> bool:
        """Whether an open link's reference is worth computing yet."""

    def gains(self, timed: Mapping[Link, float]) -> dict[Link, float]:
        """How much the next batch of each link promises, given their best times."""

    def skips_race(self, session: Session, link: Link) -> bool:
        """Whether a link whose search is over ends without a final race."""

    def race_divisor(self, link: Link) -> int:
        """Its race gets this many times fewer finalists than usual."""

    def finish(self, session: Session) -> None:
        """Take the next step of a job whose links have all ended. The last step ends the job."""

    def phase(self) -> object:
        """A value that changes whenever `prepare` or `finish` may have a step to take."""

    def is_answer(self) -> bool:
        """Whether, having succeeded, it can stand for a later job that asks the same."""

    def waiting_for(self) -> str | None:
        """What `finish` is waiting for, in words."""

    def annotate(self, tasks: Mapping[Link, TaskView]) -> None:
        """Say which tasks are used."""

    def model_view(self) -> ModelView | None: ...

    def exports(self, session: Session) -> Exports: ...
