"""Files, by the hash of their content."""

from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey, LargeBinary
from sqlalchemy.orm import Mapped, mapped_column

from tunefleet_db.columns import Now
from tunefleet_db.tables.base import Row


class Blob(Row):
    """An upload, binary or reference, so that machines need share no disk."""

    __tablename__ = "blobs"

    key: Mapped[str] = mapped_column(primary_key=True)
    uploaded: Mapped[bool]
    """An upload is kept while nothing refers to it, since a job may yet name it."""
    content: Mapped[bytes] = mapped_column(LargeBinary, deferred=True)
    """Its first bytes. The rest, if any, are in its parts. A joined blob has pieces instead."""
    size: Mapped[int] = mapped_column(BigInteger, server_default="0")
    created_at: Mapped[datetime] = mapped_column(default=Now())


class BlobPart(Row):
    """One value would have to be in memory whole, and PostgreSQL's end at 1 GB."""

    __tablename__ = "blob_parts"

    key: Mapped[str] = mapped_column(ForeignKey("blobs.key", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    content: Mapped[bytes] = mapped_column(LargeBinary)
