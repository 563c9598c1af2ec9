"""Content-addressed bytes."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime

from sqlalchemy import ColumnElement, delete, exists, func, or_, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet_db.columns import Now, upsert
from tunefleet_db.models import Batch, Blob, Task, Trial

_REFERENCES = (Trial.binary_blob, Batch.binary_blob, Task.reference_blob, Task.inputs_blob)
_IS_UNUSED = ~or_(*(exists().where(column == Blob.key) for column in _REFERENCES))


def put(session: Session, content: bytes, uploaded: bool = False) -> str:
    """An upload that is sent again is as old as the latest time."""
    key = hashlib.sha256(content).hexdigest()
    statement = upsert(session, Blob).values(key=key, content=content, uploaded=uploaded)
    # An update, even one that changes nothing, locks the row against a concurrent `release`.
    changes = {"uploaded": True, "created_at": Now()} if uploaded else {"uploaded": Blob.uploaded}
    session.execute(statement.on_conflict_do_update(index_elements=[Blob.key], set_=changes))
    return key


def get(session: Session, key: str) -> bytes:
    return session.execute(select(Blob.content).where(Blob.key == key)).scalar_one()


def get_upload(session: Session, key: str) -> bytes | None:
    return session.scalar(select(Blob.content).where(Blob.key == key, Blob.uploaded))


def release(session: Session, keys: Iterable[str | None]) -> int:
    """Delete those of these blobs that nothing refers to any more. Returns their size."""
    if not (named := {key for key in keys if key}):
        return 0
    return sum(_delete_unused(session, Blob.key.in_(named) & ~Blob.uploaded))


def count_uploads(session: Session, until: datetime) -> int:
    """Those that `delete_uploads` would delete."""
    query = select(func.count()).where(Blob.uploaded, Blob.created_at <= until, _IS_UNUSED)
    return session.execute(query).scalar_one()


def delete_uploads(
    session: Session, until: datetime, among: Collection[str] | None = None
) -> tuple[int, int]:
    """The unused ones that were sent by then. Returns their number and their size."""
    old = Blob.uploaded & (Blob.created_at <= until)
    sizes = _delete_unused(session, old if among is None else old & Blob.key.in_(among))
    return len(sizes), sum(sizes)


def _delete_unused(session: Session, which: ColumnElement[bool]) -> Sequence[int]:
    session.flush()
    unused = delete(Blob).where(which, _IS_UNUSED).returning(func.length(Blob.content))
    with suppress(IntegrityError), session.begin_nested():
        return session.scalars(unused, execution_options={"synchronize_session": False}).all()
    return []
