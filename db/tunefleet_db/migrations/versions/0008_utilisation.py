"""How busy each device has been of late."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column(
        "devices", sa.Column("utilisation", sa.Double(), nullable=False, server_default="0")
    )
