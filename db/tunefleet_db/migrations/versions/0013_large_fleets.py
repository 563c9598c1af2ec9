"""Writers share no counter, no write reads all that is in flight, and a far worker gets more."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_INDEXES = (
    ("batches_claimed", "batches", "worker_id", "worker_id IS NOT NULL"),
    (
        "trials_ranked_with_binaries",
        "trials",
        "task_id",
        "binary_blob IS NOT NULL AND anchor_ratio IS NOT NULL",
    ),
)


def upgrade() -> None:
    op.create_table(
        "journal",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("tallies", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("journal_pkey")),
    )
    op.add_column("workers", sa.Column("ahead", sa.Integer(), nullable=False, server_default="0"))
    for name, table, column, condition in _INDEXES:
        where = sa.text(condition)
        op.create_index(name, table, [column], postgresql_where=where, sqlite_where=where)
