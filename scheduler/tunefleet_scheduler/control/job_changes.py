"""Which jobs are worth advancing. That takes a job's lock, and reads its trials."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from tunefleet_db.tables import Job, Link
from tunefleet_scheduler.control import lifecycle
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_scheduler.kinds import kind_of

_EARLY_TRIALS = 32
"""A task's first results are looked at as they come, since all of them may be failures."""
_LATER_RESULTS_EVERY = timedelta(seconds=1)
"""They can only show that a long search has converged, which is not urgent."""
_MILESTONE_BITS = 6


@dataclass(frozen=True)
class _Seen:
    phase: object
    finished: dict[int, int]
    """Trials, by link, rounded down to a milestone."""
    at: datetime


class JobChanges:
    def __init__(self) -> None:
        self._advanced: dict[str, _Seen] = {}

    def due(self, snapshot: Snapshot) -> Iterator[tuple[str, set[int]]]:
        """Each with its links that have no new results. A job that raises stays due."""
        ids = {job.id for job in snapshot.jobs}
        self._advanced = {job_id: seen for job_id, seen in self._advanced.items() if job_id in ids}
        for job in snapshot.jobs:
            finished = _finished_trials(snapshot, job)
            seen = _Seen(_phase(snapshot, job, finished), finished, snapshot.now)
            before = self._advanced.get(job.id)
            if before is None or _calls_for_a_look(before, seen):
                unchanged = finished.items() & before.finished.items() if before else set()
                yield job.id, {link_id for link_id, _ in unchanged}
                self._advanced[job.id] = seen


def _calls_for_a_look(before: _Seen, seen: _Seen) -> bool:
    is_time = abs(seen.at - before.at) >= _LATER_RESULTS_EVERY
    return seen.phase != before.phase or (is_time and seen.finished != before.finished)


def _finished_trials(snapshot: Snapshot, job: Job) -> dict[int, int]:
    pending: Counter[int] = Counter()
    for group in snapshot.by_job[job.id]:
        pending[group.link.id] += group.size if group.kind == "trials" else 0
    return {
        link.id: _milestone(link, link.trials_reserved - pending[link.id]) for link in job.links
    }


def _milestone(link: Link, finished: int) -> int:
    """Judging convergence reads half of a search, so a long one must grow more between looks."""
    step = 1 << max(0, finished.bit_length() - _MILESTONE_BITS)
    return finished if finished == link.trial_budget else finished // step * step


def _phase(snapshot: Snapshot, job: Job, finished: dict[int, int]) -> object:
    """Whatever may move the job on at once, if it changes."""
    deadline, in_flight = lifecycle.deadline_of(job), snapshot.by_job[job.id]
    awaited = [group for group in in_flight if group.kind != "trials" or job.stop_reason]
    return (
        job.stop_reason,
        job.checking,
        job.trials_reserved == job.trial_budget,
        kind_of(job).phase(),
        deadline is not None and snapshot.now >= deadline,
        any(group.kind == "trials" for group in in_flight),
        sum(group.count for group in awaited),
        max((group.last_id for group in awaited), default=None),
        [(link.state, link.error, link.task.reference_blob) for link in job.links],
        [
            (min(finished[link.id], _EARLY_TRIALS), finished[link.id] == link.trial_budget)
            for link in job.links
        ],
    )
