"""Accepts a job. Everything is parsed and checked first; then one transaction stores it."""

import logging
from collections.abc import Callable
from functools import partial

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet.errors import BadInput, PluginFailed, TooMany
from tunefleet.protocol.spec import JobSpec
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import blobs, jobs
from tunefleet_db.tables import Job
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake.contents import Contents, read_contents, read_plugins
from tunefleet_scheduler.api.intake.devices import class_name_for, resolve_class
from tunefleet_scheduler.api.intake.matching import match_all
from tunefleet_scheduler.api.intake.new_jobs import insert_failed, insert_job
from tunefleet_scheduler.api.intake.request import JobRequest

_INSERT_ATTEMPTS = 20

_Insert = Callable[[Session], Job]

log = logging.getLogger(__name__)


def submit(context: Services, request: JobRequest) -> str:
    """Returns the job's id."""
    spec = request.spec
    with context.database.read() as session:
        if repeated := _repeated(session, request):
            return repeated
        class_name = admit(context, session, spec)
    plugins = read_plugins(context, spec)
    try:
        with context.child(plugins) as child:
            contents = read_contents(context, child, spec, plugins)
            _require_a_cpu_if_needed(context, spec, contents)
            return store(context, request, child, class_name, contents)
    except PluginFailed as error:
        insert = partial(insert_failed, request, plugins, error)
        return _write(context, request, lambda: insert)


def admit(context: Services, session: Session, spec: JobSpec) -> str:
    """The refusals that need no child. Returns the name of the job's class."""
    if (active := jobs.count_active(session)) >= context.settings.max_jobs:
        raise TooMany(
            f"{active} jobs are queued or running, which is the limit; send it again when one "
            "has ended, or raise the server's TUNEFLEET_MAX_JOBS"
        )
    return class_name_for(session, spec)


def _require_a_cpu_if_needed(context: Services, spec: JobSpec, contents: Contents) -> None:
    if contents.model is not None and (obstacle := contents.model.parsed.obstacle):
        with context.database.read() as session:
            if resolve_class(session, spec.device).kind != "cpu":
                raise BadInput(
                    f"the workload has {obstacle}, which only a CPU can take; tune it for one"
                )


def store(
    context: Services, request: JobRequest, child: Child, class_name: str, contents: Contents
) -> str:
    def prepare() -> _Insert:
        # The child ends here, so that it keeps no turn on the cores while the write waits.
        with child:
            matches = match_all(context, child, contents)
        return partial(insert_job, request, class_name, contents, matches)

    return _write(context, request, prepare)


def _write(context: Services, request: JobRequest, prepare: Callable[[], _Insert]) -> str:
    """`prepare` does all that is slow, since on SQLite every other write waits for this one."""
    for _ in range(_INSERT_ATTEMPTS):
        insert = prepare()
        try:
            with context.database.write() as session:
                return _repeated(session, request) or insert(session).id
        except IntegrityError as error:
            # Another request stored the same workload, task or key first, or deleted an upload.
            log.debug("the job will be stored again: %s", error.orig)
            _require_uploads(context, request.spec)
    raise TooMany("other requests kept storing the same workloads first; send the job again")


def _require_uploads(context: Services, spec: JobSpec) -> None:
    with context.database.read() as session:
        for key in spec.upload_ids:
            if not blobs.is_upload(session, key):
                raise BadInput(
                    f"upload '{key}' was deleted while the job was being read; send both again"
                )


def _repeated(session: Session, request: JobRequest) -> str | None:
    key = request.idempotency_key
    if key is None or (job := jobs.with_idempotency_key(session, request.token_name, key)) is None:
        return None
    if job.spec != request.spec:
        raise BadInput(
            f"this Idempotency-Key was used for job {job.id}, which differs; use a new key"
        )
    return job.id
