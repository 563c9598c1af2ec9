"""What a worker needs to be given work, and whose turn it is."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("workers", sa.Column("tvm_version", sa.Text()))
    op.add_column("workers", sa.Column("fault", sa.Text()))
    op.add_column("jobs", sa.Column("served_at", TIME))
    cluster = op.create_table(
        "cluster",
        sa.Column("id", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("tvm_version", sa.Text(), nullable=True),
        sa.Column("scheduler_seen_at", TIME, nullable=True),
        sa.CheckConstraint("id = 1", name=op.f("cluster_is_one_row")),
        sa.PrimaryKeyConstraint("id", name=op.f("cluster_pkey")),
    )
    op.bulk_insert(cluster, [{"id": 1}])
