"""Brings a database to this release's schema, or waits until someone else has."""

import logging
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy import inspect, text

from tunefleet.errors import Conflict, Unreachable
from tunefleet_db.engine import Database

MIGRATIONS = Path(__file__).with_name("migrations")

_MIGRATION_LOCK = 0x74756E65
_POLL_S, _SLOW_POLL_S = 0.05, 1.0
_QUIET_S = 10.0

log = logging.getLogger(__name__)


def known_revisions() -> list[str]:
    """Read from the files' names, which saves each service the import of Alembic."""
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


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
    with database.write() as session:
        if not database.is_sqlite:
            session.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
        settings.attributes["connection"] = session.connection()
        command.upgrade(settings, revision)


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
