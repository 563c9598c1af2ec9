"""Content-addressed bytes."""

import hashlib
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import IO, Any

from sqlalchemy import delete, exists, func, insert, or_, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet_db import bulk
from tunefleet_db.columns import IsAmong, Now, upsert
from tunefleet_db.prepared import Prepared
from tunefleet_db.tables import Batch, Blob, BlobPart, JobPlugin, Model, Task, Trial

PART_BYTES = 4 << 20

_REFERENCES = (
    *(Trial.binary_blob, Batch.binary_blob, Task.reference_blob, Task.inputs_blob),
    *(Model.onnx_blob, Model.inputs_blob, Model.module_blob, Model.library_blob),
    JobPlugin.blob,
)
_IS_UNUSED = ~or_(*(exists().where(column == Blob.key) for column in _REFERENCES))
_FIRST_PARTS = Prepared(select(Blob.key, Blob.content, Blob.size).where(IsAmong(Blob.key, "keys")))
_DELETE_UNUSED = delete(Blob).where(_IS_UNUSED).returning(Blob.size)
_RELEASE = Prepared(_DELETE_UNUSED.where(IsAmong(Blob.key, "keys"), ~Blob.uploaded))
_BEFORE_DELETING = Prepared(text("SAVEPOINT deleting"))
_UNDO_DELETING = Prepared(text("ROLLBACK TO SAVEPOINT deleting"))


def put(session: Session, content: bytes, uploaded: bool = False) -> str:
    return put_file(session, io.BytesIO(content), uploaded)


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


def put_file(session: Session, file: IO[bytes], uploaded: bool = False) -> str:
    """An upload that is sent again is as old as the latest time."""
    digest = hashlib.sha256()
    for part in _parts_of(file):
        digest.update(part)
    key, size, parts = digest.hexdigest(), file.tell(), _parts_of(file)
    row = upsert(session, Blob).values(
        key=key, content=next(parts, b""), size=size, uploaded=uploaded
    )
    # An update, even one that changes nothing, locks the row against a concurrent `release`.
    changes = {"uploaded": True, "created_at": Now()} if uploaded else {"uploaded": Blob.uploaded}
    stored = row.on_conflict_do_update(index_elements=[Blob.key], set_=changes)
    is_whole = session.scalar(stored.returning(func.length(Blob.content))) == size
    if not is_whole and not session.scalar(select(exists().where(BlobPart.key == key))):
        for number, part in enumerate(parts, start=1):
            session.execute(insert(BlobPart), {"key": key, "number": number, "content": part})
    return key


def get(session: Session, key: str) -> bytes:
    return get_all(session, [key])[key]


def get_all(session: Session, keys: Collection[str]) -> dict[str, bytes]:
    rows = _FIRST_PARTS.rows(session, keys=list(keys))
    return {key: completed(session, key, first, size) for key, first, size in rows}


def completed(session: Session, key: str, first: bytes, size: int) -> bytes:
    """A blob's content, given what its own row holds."""
    if len(first) >= size:
        return first
    rest = select(BlobPart.content).filter_by(key=key).order_by(BlobPart.number)
    return b"".join([first, *session.scalars(rest)])


def is_upload(session: Session, key: str) -> bool:
    return bool(session.scalar(select(Blob.uploaded).filter_by(key=key)))


def get_upload(session: Session, key: str) -> bytes | None:
    return get(session, key) if is_upload(session, key) else None


def release(session: Session, keys: Iterable[str | None]) -> int:
    """Delete those of these blobs that nothing refers to any more. Returns their size."""
    if not (named := {key for key in keys if key}):
        return 0
    return sum(_delete_unused(session, lambda: _RELEASE.rows(session, keys=list(named))))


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
    sizes = _delete_unused(session, lambda: session.connection().execute(chosen).all())
    return len(sizes), sum(sizes)


def _parts_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(PART_BYTES), b"")


def _lock_if_stored(insert: bulk.Insert) -> bulk.Insert:
    return insert.on_conflict_do_update(index_elements=[Blob.key], set_={"uploaded": Blob.uploaded})


def _delete_unused(session: Session, deleting: Callable[[], Sequence[Any]]) -> list[int]:
    """Their sizes. Deletes none if another transaction has begun to use one meanwhile."""
    session.flush()
    # The commit ends the savepoint, which saves the round trip that `begin_nested` would make.
    _BEFORE_DELETING.run(session)
    try:
        return [size for (size,) in deleting()]
    except IntegrityError:
        _UNDO_DELETING.run(session)
        return []
