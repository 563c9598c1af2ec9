"""Large files, as lists of pieces that they share."""

from datetime import datetime

from sqlalchemy import CheckConstraint, ForeignKey, LargeBinary
from sqlalchemy.orm import Mapped, mapped_column

from tunefleet_db.columns import Now
from tunefleet_db.tables.base import Row


class Piece(Row):
    """Some bytes, by their SHA-256. It is swept away once nothing joins or holds it."""

    __tablename__ = "pieces"
    __table_args__ = (
        CheckConstraint("(content IS NULL) <> (object IS NULL)", name="is_in_one_place"),
        CheckConstraint("(store IS NULL) = (object IS NULL)", name="object_has_a_store"),
    )

    key: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int]
    store: Mapped[str | None]
    """Its address when the piece was written, so that the setting may change."""
    object: Mapped[str | None]
    """No name is used twice, so deleting an old object cannot hit a new one of equal content."""
    content: Mapped[bytes | None] = mapped_column(LargeBinary, deferred=True)
    """Last, since SQLite reads through it to reach any later column."""


class BlobPiece(Row):
    """A joined blob is these, in order. Its own row holds no content."""

    __tablename__ = "blob_pieces"

    key: Mapped[str] = mapped_column(ForeignKey("blobs.key", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    piece: Mapped[str] = mapped_column(ForeignKey("pieces.key"), index=True)


class PieceHold(Row):
    """Keeps a piece for a writer that has yet to join it."""

    __tablename__ = "piece_holds"

    holder: Mapped[str] = mapped_column(primary_key=True)
    piece: Mapped[str] = mapped_column(ForeignKey("pieces.key"), primary_key=True, index=True)
    created_at: Mapped[datetime] = mapped_column(default=Now())


class LooseObject(Row):
    """An object that no piece names: it is being written, or has yet to be deleted."""

    __tablename__ = "loose_objects"

    object: Mapped[str] = mapped_column(primary_key=True)
    store: Mapped[str]
    delete_at: Mapped[datetime]
