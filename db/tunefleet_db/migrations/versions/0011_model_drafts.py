"""A model keeps its checked library while the next is built, from kernels compiled once."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for name, empty in (("draft", "null"), ("notes", "[]"), ("phases_s", "{}")):
        op.add_column("models", sa.Column(name, sa.JSON(), nullable=False, server_default=empty))
    op.add_column("job_tasks", sa.Column("playoff_s", sa.Double()))
    op.create_table(
        "compiled_kernels",
        sa.Column("task_id", ROW_ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("kernel", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["task_id"], ["tasks.id"], name=op.f("compiled_kernels_task_id_fkey")
        ),
        sa.PrimaryKeyConstraint("task_id", "key", name=op.f("compiled_kernels_pkey")),
    )
    _restart_builds()


def _restart_builds() -> None:
    """Those of running jobs. The scheduler orders them again, in their new form."""
    op.execute("""UPDATE batches SET state = 'cancelled', finished_at = created_at,
        worker_id = NULL, lease_expires_at = NULL WHERE kind = 'export' AND finished_at IS NULL""")
    op.execute("""UPDATE models SET state = 'tuning', recipe = 'null', error = NULL
        WHERE state <> 'checked' AND job_id IN (SELECT id FROM jobs WHERE finished_at IS NULL)""")
