"""Large blobs in parts. Those stored so far stay whole."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("blobs", sa.Column("size", sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("UPDATE blobs SET size = length(content)")
    op.create_table(
        "blob_parts",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["key"], ["blobs.key"], name=op.f("blob_parts_key_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("key", "number", name=op.f("blob_parts_pkey")),
    )
