"""Counters, build workers with several queues, and records that can be withdrawn."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "tallies",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", "labels", name=op.f("tallies_pkey")),
    )
    op.add_column("batches", sa.Column("claimed_at", TIME))
    _replace_workers()
    _record_devices()
    op.add_column(
        "trials", sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.drop_index("trials_never_twice", "trials")
    counted = sa.text(
        "origin <> 'default' AND NOT withdrawn AND "
        "(outcome IS NULL OR outcome NOT IN ('build_timeout', 'run_timeout'))"
    )
    op.create_index(
        "trials_never_twice",
        "trials",
        ["task_id", "trace_hash"],
        unique=True,
        postgresql_where=counted,
        sqlite_where=counted,
    )


def _replace_workers() -> None:
    """Nothing is lost: a worker writes its row again with each heartbeat."""
    op.drop_table("workers")
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("queues", sa.JSON(), nullable=False),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("supervisor_pid", sa.Integer(), nullable=True),
        sa.Column("device_id", ID, nullable=True),
        sa.Column("expires_at", TIME, nullable=False),
        sa.CheckConstraint("stage IN ('build', 'measure')", name=op.f("workers_stage_is_known")),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("workers_device_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("workers_pkey")),
    )


def _record_devices() -> None:
    """In plain SQL, because Alembic would rebuild a SQLite table to add a foreign key."""
    id_type = ID.compile(op.get_bind().dialect)
    for table in ("trials", "finalists"):
        op.execute(
            f"ALTER TABLE {table} ADD COLUMN device_id {id_type} CONSTRAINT {table}_device_id_fkey REFERENCES devices (id)"
        )
    op.execute(
        "UPDATE trials SET device_id = (SELECT device_id FROM measurements"
        " WHERE trial_id = trials.id AND kind <> 'race' ORDER BY id LIMIT 1)"
    )
    op.execute(
        "UPDATE finalists SET device_id = (SELECT m.device_id FROM measurements m, job_tasks l, jobs j"
        " WHERE m.trial_id = finalists.trial_id AND m.kind = 'race' AND l.id = finalists.link_id"
        " AND j.id = l.job_id AND m.created_at <= COALESCE(j.finished_at, m.created_at)"
        " ORDER BY m.id DESC LIMIT 1) WHERE latency_s IS NOT NULL"
    )
