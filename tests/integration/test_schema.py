import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import CheckConstraint, inspect, select, text, update
from sqlalchemy.exc import IntegrityError

from tests.support import kernels, rows
from tests.support.servers import free_port
from tunefleet.core.conditions import default_rtol
from tunefleet.errors import Conflict, Unreachable
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.queries import blobs
from tunefleet_db.tables import Finalist, Job, RaceResult, Row, Task, Trial, Workload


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


FIRST_SCHEMA_ROWS = """
INSERT INTO device_classes VALUES ('c', 'cpu', 'null');
INSERT INTO devices VALUES (7, 'host', 'cpu:0', 'c', '[0]', :now), (8, 'other', 'cpu:0', 'c', '[0]', :now);
INSERT INTO workloads (id, structural_hash, tvm_version, plugin_set, ordinal, family, module_json, signature, created_at)
  VALUES (1, 'h', 'v', '', 0, 'f', '', 'null', :now);
INSERT INTO tasks (id, workload_id, class_name, conditions_key, conditions) VALUES (1, 1, 'c', 'k', '{}');
INSERT INTO jobs (number, id, name, spec, task_set, priority, atol, build_timeout_s, run_timeout_s, state,
  trials_reserved, trials_reused, warnings, created_at, finished_at)
  VALUES (1, 'job', 'job', 'null', 's', 0, 0, 1, 1, 'succeeded', 1, 0, '[]', :now, :now);
INSERT INTO job_tasks (id, job_id, task_id, name, weight, alternatives, argument_names, own_traces, state, trials_reserved)
  VALUES (1, 'job', 1, 'kernel', 1, 0, '[]', '[]', 'done', 1);
INSERT INTO trials (id, task_id, origin, trace, trace_hash, decisions, features, packed, outcome, relative_error,
  latency_s, is_anchor, finished_at) VALUES (1, 1, 'search', '[]', 't', '{}', '{}', '[]', 'ok', 0, 0.5, TRUE, :now);
INSERT INTO measurements VALUES (1, 1, 7, 'trials', '[0.5]', '[]', :now), (2, 1, 8, 'race', '[0.4]', '[]', :now);
INSERT INTO finalists VALUES (1, 1, 0.4, 0.1, NULL)
"""  # noqa: E501
LUCKY_TRIAL = """
INSERT INTO trials (id, task_id, origin, trace, trace_hash, decisions, features, packed, outcome,
  relative_error, absolute_error, latency_s, anchor_ratio, is_anchor, withdrawn, finished_at)
SELECT 2, 1, origin, trace, 'lucky', decisions, features, packed, 'ok', 0, 0, 0.25, 0.001, FALSE,
  FALSE, finished_at FROM trials
"""


def fill_first_schema(database):
    schema.migrate(database, "0001")
    with database.write(notify=False) as session:
        for statement in FIRST_SCHEMA_ROWS.split(";"):
            session.execute(text(statement.replace(":now", "'2026-01-01 00:00:00.000000'")))


def test_an_upgrade_keeps_the_rows_and_finds_their_devices(empty_database):
    fill_first_schema(empty_database)
    assert not schema.is_current(empty_database)

    schema.migrate(empty_database)

    with empty_database.read() as session:
        finalist = session.get_one(Finalist, (1, 1))
        trial = finalist.trial
        assert (trial.latency_s, trial.device_id, trial.withdrawn) == (0.5, 7, False)
        assert (finalist.latency_s, finalist.device_id) == (0.4, 8)
        assert session.get_one(Job, 1).token_name == "admin"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "dtype", "flop_count", "is_weak"),
    [
        ("C[i] = A[i] >> 8", "int32", 10**12, True),
        ("C[i] = A[i] * 2", "float32", 10**12, False),
        ('for k in range(T.Cast("int32", A[i])): C[i] = A[k]', "float32", 0, True),
    ],
)
def test_an_upgrade_mends_weak_checks_and_impossible_figures(
    empty_database, statement, dtype, flop_count, is_weak
):
    (function,) = kernels.parse(tvmscript=kernels.elementwise(statement, 64, dtype))
    signature = function.signature.model_copy(update={"flop_count": 10**12})
    fill_first_schema(empty_database)
    schema.migrate(empty_database, "0008")
    with empty_database.write(notify=False) as session:
        session.execute(
            update(Workload).values(module_json=function.module_json, signature=signature)
        )
        reference = blobs.put(session, b"reference")
        session.execute(
            update(Task).values(reference_blob=reference, default_rtol=default_rtol(signature))
        )
        session.execute(text(LUCKY_TRIAL))

    schema.migrate(empty_database)

    with empty_database.read() as session:
        task, lucky = session.get_one(Task, 1), session.get_one(Trial, 2)
        assert task.workload.signature.flop_count == flop_count
        assert (lucky.weakly_verified, task.reference_blob is None) == (is_weak, is_weak)
        assert lucky.anchor_ratio == 0.25 / 0.5
        (raced,) = session.scalars(select(RaceResult))
        assert (raced.trial_id, raced.standing_s, raced.device_id) == (1, 0.4, 8)


def test_a_newer_schema_is_left_alone(database):
    with database.write(notify=False) as session:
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

    with pytest.raises(IntegrityError), database.write(notify=False) as session:
        session.execute(text(statement))


def test_an_outage_is_reported_without_the_password():
    database = Database(f"postgresql://user:hunter2@127.0.0.1:{free_port()}/name")

    with pytest.raises(Unreachable, match="cannot be used") as raised:
        schema.is_current(database)

    assert "hunter2" not in str(raised.value)
