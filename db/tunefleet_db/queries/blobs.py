"""Content-addressed bytes."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

from sqlalchemy import case, delete, exists, func, insert, or_, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet.errors import NotFound
from tunefleet_db import bulk
from tunefleet_db.columns import IsAmong, Now, upsert
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import pieces
from tunefleet_db.tables import (
    Batch,
    Blob,
    BlobPart,
    BlobPiece,
    JobPlugin,
    Model,
    ModelFile,
    Task,
    Trial,
)

PART_BYTES = 4 << 20

_REFERENCES = (
    *(Trial.binary_blob, Batch.binary_blob, Task.reference_blob, Task.inputs_blob),
    *(Model.onnx_blob, Model.inputs_blob, Model.module_blob, Model.library_blob),
    *(JobPlugin.blob, ModelFile.blob),
)
_IS_UNUSED = ~or_(*(exists().where(column == Blob.key) for column in _REFERENCES))
_FIRST_PARTS = Prepared(select(Blob.key, Blob.content, Blob.size).where(IsAmong(Blob.key, "keys")))
_OWN_SIZE = case((func.length(Blob.content) == 0, 0), else_=Blob.size)
"""A joined blob has only its pieces, which `Files.sweep` frees and counts."""
_DELETE_UNUSED = delete(Blob).where(_IS_UNUSED).returning(_OWN_SIZE)
_MAY_GO = IsAmong(Blob.key, "keys"), ~Blob.uploaded
_LOCK = Prepared(select(Blob.key).where(*_MAY_GO).order_by(Blob.key).with_for_update())
_RELEASE = Prepared(_DELETE_UNUSED.where(*_MAY_GO))


def put(session: Session, content: bytes, uploaded: bool = False) -> str:
    """In this transaction. `tunefleet_db.files` is for what is too large for one."""
    key = hashlib.sha256(content).hexdigest()
    if _needs_the_rest(session, key, content[:PART_BYTES], len(content), uploaded):
        for number, start in enumerate(range(PART_BYTES, len(content), PART_BYTES), start=1):
            part = content[start : start + PART_BYTES]
            session.execute(insert(BlobPart), {"key": key, "number": number, "content": part})
    return key


def put_joined(session: Session, key: str, spans: Sequence[pieces.Span], uploaded: bool) -> None:
    if _needs_the_rest(session, key, b"", sum(span.size for span in spans), uploaded):
        pieces.join(session, key, [span.key for span in spans])


def put_all(session: Session, contents: Sequence[bytes]) -> list[str]:
    """Like `put` for each, but the small ones go in one statement."""
    keys = [hashlib.sha256(content).hexdigest() for content in contents]
    rows = []
    # In the order of their keys, so that two such writes cannot deadlock.
    for key, content in sorted(dict(zip(keys, contents, strict=True)).items()):
        if len(content) > PART_BYTES:
            put(session, content)
        else:
            rows.append({"key": key, "content": content, "size": len(content), "uploaded": False})
    bulk.insert_rows(session, Blob, rows, _lock_if_stored)
    return keys


def get(session: Session, key: str) -> bytes:
    return get_all(session, [key])[key]


def get_all(session: Session, keys: Collection[str]) -> dict[str, bytes]:
    rows = _FIRST_PARTS.rows(session, keys=list(keys))
    return {key: completed(session, key, first, size) for key, first, size in rows}


def completed(session: Session, key: str, first: bytes, size: int) -> bytes:
    """A blob's content, given what its own row holds."""
    if len(first) >= size:
        return first
    if not first:
        return b"".join(pieces.contents(session, pieces.of_blob(session, key)))
    rest = select(BlobPart.content).filter_by(key=key).order_by(BlobPart.number)
    return b"".join([first, *session.scalars(rest)])


def size_of(session: Session, key: str) -> int:
    if (size := session.scalar(select(Blob.size).filter_by(key=key))) is None:
        raise _deleted(key)
    return size


def first_part(session: Session, key: str) -> tuple[bytes, int]:
    """What its own row holds, and its size."""
    for _, first, size in _FIRST_PARTS.rows(session, keys=[key]):
        return first, size
    raise _deleted(key)


def later_part(session: Session, key: str, number: int) -> bytes:
    if (part := session.scalar(select(BlobPart.content).filter_by(key=key, number=number))) is None:
        raise _deleted(key)
    return part


def renew_upload(session: Session, key: str) -> int | None:
    """As if it had been sent again. Returns its size, if there is such an upload."""
    renewing = update(Blob).filter_by(key=key, uploaded=True).values(created_at=Now())
    return session.connection().scalar(renewing.returning(Blob.size))


def is_upload(session: Session, key: str) -> bool:
    return bool(session.scalar(select(Blob.uploaded).filter_by(key=key)))


def release(session: Session, keys: Iterable[str | None]) -> int:
    """Delete those of these blobs that nothing refers to any more. Returns their size."""
    if not (named := {key for key in keys if key}):
        return 0
    session.flush()
    # Two writes that let one blob go would each leave it for the other, unless they take turns.
    _LOCK.rows(session, keys=list(named))
    return sum(size for (size,) in _RELEASE.rows(session, keys=list(named)))


def count_uploads(session: Session, until: datetime) -> int:
    """Those that `delete_uploads` would delete."""
    query = select(func.count()).where(Blob.uploaded, Blob.created_at <= until, _IS_UNUSED)
    return session.execute(query).scalar_one()


def delete_uploads(
    session: Session, until: datetime, among: Collection[str] | None = None
) -> tuple[int, int]:
    """The unused ones that were sent by then. Returns their number and their size."""
    old = _DELETE_UNUSED.where(Blob.uploaded, Blob.created_at <= until)
    chosen = old if among is None else old.where(Blob.key.in_(among))
    try:
        with session.begin_nested():
            sizes = session.connection().scalars(chosen).all()
    except IntegrityError:
        # Another transaction has begun to use one meanwhile.
        return 0, 0
    return len(sizes), sum(sizes)


def _needs_the_rest(session: Session, key: str, first: bytes, size: int, uploaded: bool) -> bool:
    """Adds the blob's own row. An upload that is sent again is as old as the latest time."""
    row = upsert(session, Blob).values(key=key, content=first, size=size, uploaded=uploaded)
    # An update, even one that changes nothing, locks the row against a concurrent `release`.
    changes = {"uploaded": True, "created_at": Now()} if uploaded else {"uploaded": Blob.uploaded}
    stored = row.on_conflict_do_update(index_elements=[Blob.key], set_=changes)
    if session.scalar(stored.returning(func.length(Blob.content))) == size:
        return False
    has_rest = exists().where(BlobPart.key == key) | exists().where(BlobPiece.key == key)
    return not session.scalar(select(has_rest))


def _deleted(key: str) -> NotFound:
    return NotFound(f"the stored file {key} has been deleted")


def _lock_if_stored(insert: bulk.Insert) -> bulk.Insert:
    return insert.on_conflict_do_update(index_elements=[Blob.key], set_={"uploaded": Blob.uploaded})
