"""A job whose result is its kernels."""

import math
from collections.abc import Mapping, Sequence

from sqlalchemy.orm import Session

from tunefleet.protocol.views import JobError, ModelView, TaskView
from tunefleet_db.queries import jobs
from tunefleet_db.tables import Job, Link
from tunefleet_scheduler.kinds import rivalry, verdict
from tunefleet_scheduler.kinds.interface import Exports, JobKind, effort, room_s


class OperatorJob(JobKind):
    def __init__(self, job: Job, links: Sequence[Link]) -> None:
        self._job, self._links = job, links

    def reuse(self, session: Session, earlier: Job) -> None:
        self._job.warnings = earlier.warnings
        jobs.end(session, self._job, "succeeded")

    def prepare(self, session: Session) -> None:
        """Its kernels are served as soon as they are verified, so there is nothing to do."""

    def needs_reference(self, link: Link) -> bool:
        return True

    def gains(self, timed: Mapping[Link, float]) -> dict[Link, float]:
        """Each kernel matters for itself, so a slow one does not take all of the budget."""
        chances = rivalry.chances(timed)
        return {
            link: link.weight * math.sqrt(room_s(link, s) or s) * chances[link] / effort(link)
            for link, s in timed.items()
        }

    def skips_race(self, session: Session, link: Link) -> bool:
        return False

    def race_divisor(self, link: Link) -> int:
        return 1

    def finish(self, session: Session) -> None:
        if not rivalry.playoffs_are_over(session, self._job, self.rivals):
            return
        job, (failures, notes) = self._job, self.findings(session)
        if len(failures) < len(self._links):
            job.warnings = [*job.warnings, *(failure.message for failure in failures), *notes]
            jobs.end(session, job, "succeeded")
            return
        first, *others = failures
        job.stop_reason = job.stop_reason if job.trials_reserved == job.trial_budget else None
        job.warnings = [*job.warnings, *(failure.message for failure in others)]
        more = f" ({len(others)} more tasks failed too)" if others else ""
        jobs.end(session, job, "failed", JobError(code=first.code, message=first.message + more))

    @property
    def rivals(self) -> list[list[Link]]:
        return rivalry.groups_among(self._links)

    def findings(self, session: Session) -> tuple[list[JobError], list[str]]:
        """The links' failures, and notes on the others."""
        failures, notes = [], []
        for link in self._links:
            if failure := verdict.failure_of(session, link):
                failures.append(failure)
            elif note := verdict.note_on(session, link):
                notes.append(note)
        return failures, notes + verdict.disturbances(self._links)

    def phase(self) -> object:
        return None

    def is_answer(self) -> bool:
        return not any(link.error for link in self._links)

    def waiting_for(self) -> str | None:
        return None

    def annotate(self, tasks: Mapping[Link, TaskView]) -> None:
        for group in self.rivals:
            rivals = [tasks[link] for link in group]
            fastest = min(rivals, key=lambda task: task.best_latency_s or math.inf)
            for task in rivals:
                task.chosen = task is fastest and task.best_latency_s is not None

    def model_view(self) -> ModelView | None:
        return None

    def exports(self, session: Session) -> Exports:
        return Exports()
