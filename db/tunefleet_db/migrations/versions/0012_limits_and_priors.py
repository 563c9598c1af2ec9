"""A device class keeps its limits and what its trials have taught, and a task its least work."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    for table, name in (("device_classes", "roofline"), ("tasks", "work")):
        op.add_column(table, sa.Column(name, sa.JSON(), nullable=False, server_default="null"))
    op.create_table(
        "priors",
        sa.Column("class_name", sa.Text(), nullable=False),
        sa.Column("shipped_key", sa.Text(), nullable=False),
        sa.Column("last_trial", sa.BigInteger(), nullable=False),
        sa.Column("trials", sa.Integer(), nullable=False),
        sa.Column("trees", sa.LargeBinary()),
        sa.Column("score", sa.Double()),
        sa.Column("prior_score", sa.Double()),
        sa.Column("estimate_score", sa.Double()),
        sa.Column("trained_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["class_name"], ["device_classes.name"], name=op.f("priors_class_name_fkey")
        ),
        sa.PrimaryKeyConstraint("class_name", name=op.f("priors_pkey")),
    )
