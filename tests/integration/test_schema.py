import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import CheckConstraint, inspect, text
from sqlalchemy.exc import IntegrityError

from tests.support import rows
from tests.support.servers import free_port
from tunefleet.errors import Conflict, Unreachable
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.models import Row


def test_the_migrations_produce_the_declared_schema(database):
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []
        # Alembic compares no check constraints. PostgreSQL rewrites them, so go by their values.
        for table in Row.metadata.sorted_tables:
            migrated = inspect(connection).get_check_constraints(table.name)
            declared = [c for c in table.constraints if isinstance(c, CheckConstraint)]
            assert {c["name"]: re.findall("'.*?'", c["sqltext"]) for c in migrated} == {
                c.name: re.findall("'.*?'", str(c.sqltext)) for c in declared
            }


def test_a_newer_schema_is_left_alone(database):
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(Conflict, match="newer tunefleet"):
        schema.migrate(database)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE jobs SET trials_reserved = 5",
        "UPDATE jobs SET state = 'succeeded'",
        "UPDATE batches SET state = 'claimed'",
        "UPDATE trials SET outcome = 'ok', finished_at = CURRENT_TIMESTAMP",
        "UPDATE trials SET is_anchor = TRUE",
        "UPDATE trials SET trace_hash = 'same'",
    ],
)
def test_the_schema_refuses_impossible_states(database, statement):
    rows.add_batch(database, rows.add_job(database, trial_budget=4), [rows.trial(1), rows.trial(2)])

    with pytest.raises(IntegrityError), database.write() as session:
        session.execute(text(statement))


def test_an_outage_is_reported_without_the_password():
    database = Database(f"postgresql://user:hunter2@127.0.0.1:{free_port()}/name")

    with pytest.raises(Unreachable, match="cannot be used") as raised:
        schema.is_current(database)

    assert "hunter2" not in str(raised.value)
