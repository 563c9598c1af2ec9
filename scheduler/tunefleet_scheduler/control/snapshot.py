"""What one pass of the scheduler sees: the active jobs, their open batches, and the consumers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from sqlalchemy.orm import Session

from tunefleet_db.columns import now
from tunefleet_db.queries import jobs, trials, workers
from tunefleet_db.queries.batch_groups import Group, open_groups
from tunefleet_db.tables import Job


@dataclass
class Snapshot:
    session: Session
    now: datetime
    jobs: Sequence[Job]
    """By priority, then age."""
    slots: Counter[str]
    ahead: Counter[str]
    """By queue as well: the batches that far workers hold beside those in their slots."""
    groups: list[Group]
    left_alone: list[Group]
    """The open batches of the jobs that this scheduler does not run."""
    by_job: dict[str, list[Group]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def take(
        cls, session: Session, jobs_since: datetime | None, also: Collection[str] = ()
    ) -> "Snapshot":
        active = jobs.active(session, jobs_since, also)
        link_ids = {link.id for job in active for link in job.links}
        found = open_groups(session)
        ours = [group for group in found if group.link.id in link_ids]
        others = [group for group in found if group.link.id not in link_ids]
        snapshot = cls(session, now(session), active, *workers.capacities(session), ours, others)
        for group in ours:
            snapshot.by_job[group.link.job_id].append(group)
        return snapshot

    @cached_property
    def open_batches(self) -> int:
        return sum(group.count for group in self.groups)

    @cached_property
    def anchored(self) -> set[int]:
        """The tasks with a batch out that have an anchor."""
        return trials.with_anchors(self.session, [group.link.task_id for group in self.groups])

    def can_run(self, job: Job) -> bool:
        # In this order, as a class that has never had a device has no toolchain either.
        return all(self.slots[job.queue(stage)] for stage in ("measure", "build"))
