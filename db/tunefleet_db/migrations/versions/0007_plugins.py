"""Plugins, and the limits that stock scripts set."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for table, flag in (("jobs", "checking"), ("batches", "among_rivals")):
        op.add_column(
            table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.add_column("jobs", sa.Column("batch_size", sa.Integer()))
    op.add_column("job_tasks", sa.Column("trial_budget", sa.Integer()))
    op.create_table(
        "job_plugins",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("blob", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name=op.f("job_plugins_job_id_fkey"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["blob"], ["blobs.key"], name=op.f("job_plugins_blob_fkey")),
        sa.PrimaryKeyConstraint("job_id", "position", name=op.f("job_plugins_pkey")),
    )
    op.create_index(op.f("job_plugins_by_blob"), "job_plugins", ["blob"])
