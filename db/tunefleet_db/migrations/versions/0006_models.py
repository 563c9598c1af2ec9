"""Whole models."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

BLOBS = ("onnx_blob", "inputs_blob", "module_blob", "library_blob")


def upgrade() -> None:
    op.add_column("job_tasks", sa.Column("kernel", sa.Text()))
    op.create_table(
        "models",
        sa.Column("job_id", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=name == "library_blob") for name in BLOBS),
        sa.Column("signature", sa.JSON(), nullable=False),
        sa.Column("plan", sa.JSON(), nullable=False),
        sa.Column("recipe", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("latency_s", sa.Double()),
        sa.Column("onnxruntime_latency_s", sa.Double()),
        sa.Column("relative_error", sa.Double()),
        sa.CheckConstraint(
            "state IN ('tuning', 'starting', 'building', 'checked', 'failed')",
            name=op.f("models_state_is_known"),
        ),
        sa.CheckConstraint(
            "(state = 'checked') = (latency_s IS NOT NULL)", name=op.f("models_checked_is_timed")
        ),
        sa.CheckConstraint(
            "state <> 'failed' OR error IS NOT NULL", name=op.f("models_failed_says_why")
        ),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name=op.f("models_job_id_fkey"), ondelete="CASCADE"
        ),
        *(
            sa.ForeignKeyConstraint([name], ["blobs.key"], name=op.f(f"models_{name}_fkey"))
            for name in BLOBS
        ),
        sa.PrimaryKeyConstraint("job_id", name=op.f("models_pkey")),
    )
    for name in BLOBS:
        op.create_index(op.f(f"models_by_{name}"), "models", [name])
