"""Finding, locking and ending jobs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, func, select, update
from sqlalchemy.orm import Session, joinedload, selectinload
from sqlalchemy.orm.attributes import set_committed_value

from tunefleet.core import isas
from tunefleet.errors import NotFound
from tunefleet.protocol.views import JobError, JobState
from tunefleet_db.columns import IsAmong, Now, now
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import batches, job_models
from tunefleet_db.tables import Batch, Job, Link, Task

_NAMED = select(Job).filter_by(id=bindparam("job"))
_LOCKED = _NAMED.with_for_update(key_share=True)
_ACTIVE = (
    select(Job)
    .where(Job.finished_at.is_(None))
    .options(selectinload(Job.links), joinedload(Job.model))
    .order_by(Job.priority.desc(), Job.number)
)
_ACTIVE_SINCE = _ACTIVE.where((Job.created_at >= bindparam("since")) | IsAmong(Job.id, "also"))
_SERVE = (
    update(Job)
    .filter_by(id=bindparam("job"), finished_at=None)
    .values(state="running", started_at=func.coalesce(Job.started_at, Now()), served_at=Now())
)
_IF_FREE = _NAMED.with_only_columns(Job.number).with_for_update(key_share=True, skip_locked=True)
_SERVE_IF_FREE = Prepared(_SERVE.where(Job.number.in_(_IF_FREE.correlate(None))))
_START = Prepared(_SERVE.where(Job.state == "queued"))


@dataclass(frozen=True)
class JobFilter:
    name: str | None = None
    """A part of it, in any case."""
    state: JobState | None = None
    token: str | None = None


def find(session: Session, job_id: str, lock: bool = False) -> Job:
    """Every change to a job, its links' states or its budget happens under this lock."""
    query = _LOCKED if lock else _NAMED
    job = session.scalar(query, {"job": job_id}) if job_id.isprintable() else None
    if job is None:
        raise NotFound(f"there is no job {job_id!r}; `tunefleet jobs` lists them")
    return job


def own_key(token_name: str, idempotency_key: str) -> str:
    """As it is stored, in a column that is unique across tokens. No header holds a line break."""
    return f"{token_name}\n{idempotency_key}"


def with_idempotency_key(session: Session, token_name: str, key: str) -> Job | None:
    """The first release stored keys without their token's name."""
    has_key = Job.idempotency_key.in_([own_key(token_name, key), key])
    return session.scalar(select(Job).where(has_key, Job.token_name == token_name))


def newest(
    session: Session, before: int | None, limit: int, wanted: JobFilter | None = None
) -> Sequence[Job]:
    query, wanted = select(Job).order_by(Job.number.desc()).limit(limit), wanted or JobFilter()
    if before is not None:
        query = query.where(Job.number < before)
    if wanted.name:
        query = query.where(Job.name.icontains(wanted.name.strip(), autoescape=True))
    if wanted.state:
        query = query.filter_by(state=wanted.state)
    if wanted.token:
        query = query.filter_by(token_name=wanted.token.strip())
    return session.scalars(query).all()


def active(session: Session, since: datetime | None, also: Collection[str] = ()) -> Sequence[Job]:
    """`also` names jobs that are wanted even if they are older than `since`."""
    query = _ACTIVE if since is None else _ACTIVE_SINCE
    found = session.scalars(query, {"since": since, "also": list(also)}).all()
    for job in found:
        attach_links(job, job.links)
    return found


def attach_links(job: Job, links: Iterable[Link]) -> None:
    """A link does not name its job by the primary key, so each would ask for it again."""
    for link in links:
        set_committed_value(link, "job", job)


def load_tasks(session: Session, job: Job) -> None:
    """In one statement, what each link would otherwise ask for by itself."""
    attach_links(job, job.links)
    query = select(Task).where(Task.id.in_([link.task_id for link in job.links]))
    session.scalars(query.options(joinedload(Task.workload))).all()


def link_of(session: Session, job: Job, link_id: int) -> Link:
    attach_links(job, [link := session.get_one(Link, link_id)])
    return link


def count_active(session: Session) -> int:
    return session.execute(select(func.count()).where(Job.finished_at.is_(None))).scalar_one()


def succeeded_with(session: Session, task_set: str) -> Sequence[Job]:
    """Those that spent most come first, and of those the newest."""
    query = select(Job).filter_by(task_set=task_set, state="succeeded")
    return session.scalars(query.order_by(Job.trials_reserved.desc(), Job.number.desc())).all()


def mark_served(session: Session, job_id: str) -> None:
    """Once it has started, this only decides turns, and is not worth waiting for the job's lock."""
    if not _SERVE_IF_FREE.run(session, job=job_id):
        _START.run(session, job=job_id)


def ahead_of(session: Session, job: Job) -> str | None:
    """A job of a higher priority that has work out on the same devices, while this one has none."""
    classes = [isas.class_name(job.offered_class, isa) for isa in (None, *isas.NAMES)]
    out = (
        select(Job.id)
        .select_from(Batch)
        .join(Link)
        .join(Job)
        .join(Task, Task.id == Link.task_id)
        .where(Batch.finished_at.is_(None), Task.class_name.in_(classes))
    )
    ahead = session.scalar(out.where(Job.priority > job.priority).limit(1))
    own = out.where(Job.id == job.id, Batch.state != "waiting").limit(1)
    return None if ahead is None or session.scalar(own) else ahead


def end(session: Session, job: Job, state: JobState, error: JobError | None = None) -> None:
    # Again, since a batch may have been split meanwhile.
    while unwanted := batches.open_batches(session, job.id):
        batches.cancel(session, *(batch.id for batch in unwanted))
    if job.model is not None:
        job_models.drop_draft(session, job.model)
    job.finished_at, job.state = now(session), state
    if state == "succeeded" and job.started_at is None:
        job.started_at = job.finished_at
    if error is not None:
        job.error_code, job.error_message = error.code, error.message


def cancel(session: Session, job_id: str) -> None:
    """Does nothing to a job that has ended."""
    job = find(session, job_id, lock=True)
    if job.finished_at is None:
        job.stop_reason = "cancelled"
        end(session, job, "cancelled")
