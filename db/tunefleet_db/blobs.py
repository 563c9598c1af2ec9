"""Content-addressed bytes."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import delete, exists, or_, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet_db.models import Batch, Blob, Task, Trial

_REFERENCES = (Trial.binary_blob, Batch.binary_blob, Task.reference_blob, Task.inputs_blob)


def put(session: Session, content: bytes, uploaded: bool = False) -> str:
    key = hashlib.sha256(content).hexdigest()
    insert = sqlite.insert if session.get_bind().dialect.name == "sqlite" else postgresql.insert
    statement = insert(Blob).values(key=key, content=content, uploaded=uploaded)
    # An update, even one that changes nothing, locks the row against a concurrent `release`.
    session.execute(
        statement.on_conflict_do_update(
            index_elements=[Blob.key], set_={"uploaded": True if uploaded else Blob.uploaded}
        )
    )
    return key


def get(session: Session, key: str) -> bytes:
    return session.execute(select(Blob.content).where(Blob.key == key)).scalar_one()


def get_upload(session: Session, key: str) -> bytes | None:
    return session.scalar(select(Blob.content).where(Blob.key == key, Blob.uploaded))


def release(session: Session, keys: Iterable[str | None]) -> None:
    """Delete those of these blobs that nothing refers to any more."""
    if not (named := {key for key in keys if key}):
        return
    session.flush()
    in_use = or_(*(exists().where(column == Blob.key) for column in _REFERENCES))
    unused = delete(Blob).where(Blob.key.in_(named), ~Blob.uploaded, ~in_use)
    with suppress(IntegrityError), session.begin_nested():
        session.execute(unused, execution_options={"synchronize_session": False})
