"""Writers share no counter, a worker's batches are found at once, and a far one gets more."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "journal",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("tallies", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("journal_pkey")),
    )
    op.add_column("workers", sa.Column("ahead", sa.Integer(), nullable=False, server_default="0"))
    claimed = sa.text("worker_id IS NOT NULL")
    op.create_index(
        "batches_claimed", "batches", ["worker_id"], postgresql_where=claimed, sqlite_where=claimed
    )
