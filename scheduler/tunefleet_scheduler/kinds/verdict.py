"""What a user should know of a link that has ended."""

from collections.abc import Iterable, Sequence

from sqlalchemy.orm import Session

from tunefleet.protocol.views import JobError
from tunefleet_db.queries import standings, trials
from tunefleet_db.tables import Link

_NAMED_LINKS = 5


def failure_of(session: Session, link: Link) -> JobError | None:
    if link.state == "failed":
        return JobError(code="task_failed", message=f"{link.name}: {link.error}")
    if link.trials_reserved and not trials.leaders(session, link, 1):
        example = trials.commonest_failure(session, link)
        cause = (
            f"trial {example.id} is typical ({example.outcome}): {example.error}"
            if example
            else "the fastest ones failed when checked again"
        )
        message = f"{link.name}: all {link.trials_reserved} trials failed; {cause}"
        return JobError(code="all_trials_failed", message=message)
    if not standings.of_link(session, link):
        default = trials.default_of(session, link.task_id)
        cause = (default and default.error) or "it is outside the job's tolerance"
        message = f"{link.name}: no trial was verified, nor was the function as submitted: {cause}"
        return JobError(code="no_kernel", message=message)
    return None


def note_on(session: Session, link: Link) -> str | None:
    if link.error is not None:
        return f"{link.name}: its time is not from a final race: {link.error}"
    if not trials.leaders(session, link, 1):
        if link.stop_reason == "search_failed":
            # The job has had a warning with the cause since then.
            return None
        if link.stop_reason == "exhausted" and not link.job.spec.search:
            return f"{link.name}: with no right trace and no search, it is kept as submitted"
        if link.stop_reason == "exhausted":
            return (
                f"{link.name}: it offers nothing to schedule, so it is kept as submitted; "
                "the cores can share only a loop around a T.sblock whose turns write different "
                "elements"
            )
        return f"{link.name}: the budget ended before its first trial, so it is kept as submitted"
    default = trials.default_of(session, link.task_id)
    if default is not None and default.outcome != "ok":
        return f"{link.name}: the function as submitted has no time, as it {default.error}"
    return None


def disturbances(links: Iterable[Link]) -> list[str]:
    """One warning for all of them, if any."""
    if not (disturbed := [link for link in links if link.disturbed]):
        return []
    return [
        f"other work had the device during every attempt at the final race of "
        f"{names_of(disturbed)}, so a slower kernel may have won, and the times may be off; "
        "tune again with --no-reuse when the machine is quiet"
    ]


def names_of(links: Sequence[Link]) -> str:
    return listed([link.name for link in links])


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_LINKS
    return ", ".join(names[:_NAMED_LINKS]) + f" and {more} more" * (more > 0)
