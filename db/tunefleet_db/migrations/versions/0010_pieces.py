"""Large files in pieces, and a model's files by name."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "pieces",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("store", sa.Text()),
        sa.Column("object", sa.Text()),
        sa.Column("content", sa.LargeBinary()),
        sa.CheckConstraint(
            "(content IS NULL) <> (object IS NULL)", name=op.f("pieces_is_in_one_place")
        ),
        sa.CheckConstraint(
            "(store IS NULL) = (object IS NULL)", name=op.f("pieces_object_has_a_store")
        ),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Weights hardly shrink, and trying takes longer than storing them.
        op.execute("ALTER TABLE pieces ALTER COLUMN content SET STORAGE EXTERNAL")
    op.create_table(
        "blob_pieces",
        _reference("key", "blob_pieces", "blobs.key", "CASCADE", primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        _reference("piece", "blob_pieces", "pieces.key"),
    )
    op.create_index("blob_pieces_by_piece", "blob_pieces", ["piece"])
    op.create_table(
        "piece_holds",
        sa.Column("holder", sa.Text(), primary_key=True),
        _reference("piece", "piece_holds", "pieces.key", primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index("piece_holds_by_piece", "piece_holds", ["piece"])
    op.create_table(
        "loose_objects",
        sa.Column("object", sa.Text(), primary_key=True),
        sa.Column("store", sa.Text(), nullable=False),
        sa.Column("delete_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "model_files",
        _reference("job_id", "model_files", "models.job_id", "CASCADE", primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        _reference("blob", "model_files", "blobs.key"),
    )
    op.create_index("model_files_by_blob", "model_files", ["blob"])


def _reference(
    column: str, table: str, target: str, ondelete: str | None = None, primary_key: bool = False
) -> sa.Column[str]:
    key = sa.ForeignKey(target, name=op.f(f"{table}_{column}_fkey"), ondelete=ondelete)
    return sa.Column(column, sa.Text(), key, nullable=False, primary_key=primary_key)
