"""How many trials the active jobs still want, for the devices' page and for scaling."""

from collections import Counter

from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.protocol.spec import DEFAULT_TRIALS_PER_TASK
from tunefleet_db.queries import batch_groups, jobs
from tunefleet_db.tables import Job


def trials_wanted(job: Job) -> int:
    """For an active job. The Helm chart's scaling query must agree with this."""
    if job.trial_budget is None:
        return DEFAULT_TRIALS_PER_TASK
    # Even with its budget spent, it needs a device for its last batches and its race.
    return max(job.trial_budget - job.trials_reserved, 1)


def backlogs(session: Session) -> Counter[str]:
    """By class: the trials that are under way, and those still in the active jobs' budgets."""
    found: Counter[str] = Counter()
    for job in jobs.active(session, None):
        unspent = 0 if job.stop_reason else (job.trial_budget or 0) - job.trials_reserved
        found[job.offered_class] += max(unspent, 0)
    for group in batch_groups.open_groups(session):
        if group.kind == "trials":
            found[isas.offered_class(group.link.task.class_name)] += group.size
    return found
