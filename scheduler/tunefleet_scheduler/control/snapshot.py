"""What one pass of the scheduler sees: the active jobs, their open batches, and the consumers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from sqlalchemy.orm import Session

from tunefleet_db.columns import now
from tunefleet_db.queries import batches, fleet, jobs, trials
from tunefleet_db.tables import Batch, Job


@dataclass
class Snapshot:
    session: Session
    now: datetime
    jobs: Sequence[Job]
    """By priority, then age."""
    slots: Counter[str]
    batches: list[Batch]
    left_alone: list[Batch]
    """The open batches of the jobs that this scheduler does not run."""
    by_job: dict[str, list[Batch]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def take(
        cls, session: Session, jobs_since: datetime | None, also: Collection[str] = ()
    ) -> "Snapshot":
        active = jobs.active(session, jobs_since, also)
        link_ids = {link.id for job in active for link in job.links}
        found = batches.open_batches(session)
        ours = [batch for batch in found if batch.link_id in link_ids]
        others = [batch for batch in found if batch.link_id not in link_ids]
        snapshot = cls(session, now(session), active, fleet.live_slots(session), ours, others)
        for batch in ours:
            snapshot.by_job[batch.link.job_id].append(batch)
        return snapshot

    @cached_property
    def anchored(self) -> set[int]:
        """The tasks with a batch out that have an anchor."""
        return trials.with_anchors(self.session, [batch.link.task_id for batch in self.batches])

    def can_run(self, job: Job) -> bool:
        # In this order, as a class that has never had a device has no toolchain either.
        return all(self.slots[job.queue(stage)] for stage in ("measure", "build"))
