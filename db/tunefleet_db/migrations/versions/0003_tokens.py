"""Tokens with scopes. Earlier jobs all came from the admin token."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("scopes", sa.JSON(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("revoked_at", TIME, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("tokens_pkey")),
        sa.UniqueConstraint("name", name=op.f("tokens_unique_name")),
        sa.UniqueConstraint("digest", name=op.f("tokens_unique_digest")),
    )
    op.add_column(
        "jobs", sa.Column("token_name", sa.Text(), nullable=False, server_default="admin")
    )
