"""Accepts a job. Everything is parsed and checked first; then one transaction stores it."""

from collections.abc import Callable
from functools import partial

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet.errors import BadInput, PluginFailed, TooMany
from tunefleet_db.queries import jobs
from tunefleet_db.tables import Job
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake.contents import read_contents, read_plugins
from tunefleet_scheduler.api.intake.devices import resolve_class
from tunefleet_scheduler.api.intake.new_jobs import insert_failed, insert_job
from tunefleet_scheduler.api.intake.request import JobRequest

_INSERT_ATTEMPTS = 5


def submit(context: Services, request: JobRequest) -> str:
    """Returns the job's id."""
    spec = request.spec
    with context.database.read() as session:
        if repeated := _repeated(session, request):
            return repeated
        if (active := jobs.count_active(session)) >= context.settings.max_jobs:
            raise TooMany(
                f"{active} jobs are queued or running, which is the limit; send it again when one "
                "has ended, or raise the server's TUNEFLEET_MAX_JOBS"
            )
        class_name = resolve_class(session, spec.device).name
    plugins = read_plugins(context, spec)
    with context.child(plugins) as child:
        try:
            contents = read_contents(context, child, spec, plugins)
        except PluginFailed as error:
            return _store(context, request, partial(insert_failed, request, plugins, error))
        return _store(context, request, partial(insert_job, request, child, class_name, contents))


def _store(context: Services, request: JobRequest, insert: Callable[[Session], Job]) -> str:
    for attempts_left in reversed(range(_INSERT_ATTEMPTS)):
        try:
            with context.database.write() as session:
                return _repeated(session, request) or insert(session).id
        except IntegrityError:
            # Another request stored the same workload, task or key first.
            if not attempts_left:
                raise
    raise AssertionError("the last attempt returns or raises")


def _repeated(session: Session, request: JobRequest) -> str | None:
    key = request.idempotency_key
    if key is None or (job := jobs.with_idempotency_key(session, key)) is None:
        return None
    if job.spec != request.spec:
        raise BadInput(
            f"this Idempotency-Key was used for job {job.id}, which differs; use a new key"
        )
    return job.id
