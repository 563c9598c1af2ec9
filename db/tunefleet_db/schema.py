"""Brings a database to this release's schema, or waits until someone else has."""

import logging
import time
from contextlib import closing
from functools import cache
from pathlib import Path

from sqlalchemy import inspect, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from tunefleet.errors import Conflict, Unreachable
from tunefleet.host.versions import tvm_version
from tunefleet_db.engine import Database
from tunefleet_db.queries import cluster, leases
from tunefleet_db.tables import Row

MIGRATIONS = Path(__file__).with_name("migrations")

_MIGRATION_LOCK = 0x74756E65
_POLL_S, _SLOW_POLL_S = 0.05, 1.0
_QUIET_S = 10.0
_LOCK_PATIENCE_MS = 500
_LOCK_REFUSED = ("55P03", "40P01")
"""A timeout, and a deadlock."""

log = logging.getLogger(__name__)


def known_revisions() -> list[str]:
    """Read from the files' names, which saves each service the import of Alembic."""
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


@cache
def own_version() -> str:
    """What a service must have in common with its cluster."""
    return cluster.version_of(tvm_version(), known_revisions()[-1])


def current_revision(database: Database) -> str | None:
    with database.read() as session:
        if not inspect(session.connection()).has_table("alembic_version"):
            return None
        revision = session.scalar(text("SELECT version_num FROM alembic_version"))
    if revision is not None and revision not in known_revisions():
        raise Conflict(
            f"the database has schema {revision}, from a newer tunefleet or another program; "
            "upgrade tunefleet, or give it a database of its own"
        )
    return None if revision is None else str(revision)


def is_current(database: Database) -> bool:
    return current_revision(database) == known_revisions()[-1]


def migrate(database: Database, revision: str = "head") -> None:
    """Safe to run from several processes at once."""
    if is_current(database):
        return
    from alembic import command, config

    if database.is_sqlite:
        with database.reporting_outages(), closing(database.engine.raw_connection()) as connection:
            connection.cursor().execute("PRAGMA journal_mode = WAL")
    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with database.write(notify=False) as session:
        if not database.is_sqlite:
            session.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
            _lock_tables(session)
        settings.attributes["connection"] = session.connection()
        command.upgrade(settings, revision)
        if revision == "head":
            _retire_older_workers(session)


def _lock_tables(session: Session) -> None:
    """All at once, or none. One by one, they would deadlock with workers that are running."""
    present = set(inspect(session.connection()).get_table_names()) & Row.metadata.tables.keys()
    while present:
        try:
            with session.begin_nested():
                session.execute(text(f"SET LOCAL lock_timeout = {_LOCK_PATIENCE_MS}"))
                session.execute(text(f"LOCK TABLE {', '.join(sorted(present))}"))
                session.execute(text("SET LOCAL lock_timeout TO DEFAULT"))
            return
        except OperationalError as error:
            if getattr(error.orig, "sqlstate", None) not in _LOCK_REFUSED:
                raise
        time.sleep(_POLL_S)


def _retire_older_workers(session: Session) -> None:
    """They may verify less strictly than this release, so they write nothing more."""
    if tvm := cluster.tvm_version(session):
        current = cluster.version_of(tvm, known_revisions()[-1])
        if cluster.version(session) != current:
            cluster.set_version(session, current)
            leases.take_all_back(session)


def wait_until_current(database: Database) -> None:
    started = time.monotonic()
    next_notice = started + _QUIET_S
    while True:
        try:
            if is_current(database):
                return
            reason = "the database's schema is missing or old; run `tunefleet migrate`"
        except Unreachable as error:
            reason = str(error)
        if time.monotonic() > next_notice:
            log.warning("waiting: %s", reason)
            next_notice += 6 * _QUIET_S
        time.sleep(_POLL_S if time.monotonic() < started + _QUIET_S else _SLOW_POLL_S)
