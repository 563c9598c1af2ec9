"""A job's plugins, and the check that they get on real workers."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.protocol.plugin_files import PluginFile, PluginSet
from tunefleet_db.queries import blobs, leases
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Batch, Job, JobPlugin


def rows_for(plugins: PluginSet) -> list[JobPlugin]:
    return [JobPlugin(position=n, name=p.name, blob=p.id) for n, p in enumerate(plugins)]


def of_job(session: Session, job_id: str) -> PluginSet:
    rows = session.scalars(select(JobPlugin).filter_by(job_id=job_id).order_by(JobPlugin.position))
    return tuple(PluginFile(row.name, blobs.get(session, row.blob)) for row in rows.all())


def add_check(session: Session, job: Job) -> None:
    job.checking = True
    session.add(Batch(link=job.carrier, kind="check", size=1))


def record_check(session: Session, batch: Held, error: str | None) -> None:
    """The scheduler ends the job, since only it may lock the job's row now."""
    batch.link(session).error = error
    if error is None and batch.stage == "build":
        leases.pass_to_measure(session, batch)
    else:
        leases.finish(session, batch)
