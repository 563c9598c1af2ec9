"""The pieces of joined blobs. `tunefleet_db.files` puts these steps into transactions."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import Session

from tunefleet.core.limits import PIECE_BYTES
from tunefleet.errors import NotFound
from tunefleet_db import bulk
from tunefleet_db.columns import IsAmong, Now, now
from tunefleet_db.object_stores import Place, stores_of
from tunefleet_db.prepared import Prepared
from tunefleet_db.tables import BlobPiece, LooseObject, Piece, PieceHold

ABANDONED_AFTER = timedelta(days=1)
"""By then a writer is taken for dead."""

_GROUP_PIECES = 500
_IS_UNUSED = ~exists().where(BlobPiece.piece == Piece.key) & ~exists().where(
    PieceHold.piece == Piece.key
)
_CONTENTS = Prepared(
    select(Piece.key, Piece.store, Piece.object, Piece.content).where(IsAmong(Piece.key, "keys"))
)


class Span(NamedTuple):
    key: str
    size: int


def grouped(sizes: Iterable[int]) -> Iterator[slice]:
    """Runs of pieces that are together small enough for one transaction."""
    start = end = total = 0
    for size in sizes:
        if end > start and (total + size > PIECE_BYTES or end - start == _GROUP_PIECES):
            yield slice(start, end)
            start, total = end, 0
        end, total = end + 1, total + size
    if end > start:
        yield slice(start, end)


def hold(session: Session, holder: str, keys: Collection[str]) -> dict[str, int]:
    """Keep those of them that are stored. Returns their sizes."""
    # The lock waits for a sweep that has chosen the piece, and then leaves the piece out.
    stored = select(Piece.key, Piece.size).where(IsAmong(Piece.key, "keys")).order_by(Piece.key)
    locked = stored.with_for_update(read=True, key_share=True)
    sizes = dict(session.execute(locked, {"keys": list(keys)}).all())
    bulk.insert_rows(session, PieceHold, [{"holder": holder, "piece": k} for k in sizes], _renew)
    return sizes


def let_go(session: Session, holder: str) -> None:
    session.execute(delete(PieceHold).filter_by(holder=holder))


def announce(session: Session, places: Iterable[Place]) -> None:
    """Before they are written, so that the objects of a writer that dies can be found."""
    for store, name in places:
        session.add(LooseObject(store=store, object=name, delete_at=now(session) + ABANDONED_AFTER))


def add(
    session: Session,
    contents: Mapping[str, bytes],
    places: Mapping[str, Place],
    lost: Mapping[str, Place],
) -> None:
    """Those with a place have been written there. Those that were `lost` leave their old one."""
    rows = []
    # In the order of their keys, so that two such writes cannot deadlock.
    for key, content in sorted(contents.items()):
        store, name = places.get(key, (None, None))
        inline = None if name else content
        rows.append(
            {"key": key, "size": len(content), "store": store, "object": name, "content": inline}
        )
        if old := lost.get(key):
            moving = update(Piece).filter_by(key=key, object=old.name)
            moving = moving.values(store=store, object=name, content=inline)
            if session.connection().execute(moving).rowcount:
                session.add(LooseObject(store=old.store, object=old.name, delete_at=Now()))
    bulk.insert_rows(session, Piece, rows, _skip_if_stored)
    if places:
        # One that lost to another writer's stays loose.
        used = select(Piece.object).where(Piece.key.in_(places))
        session.execute(delete(LooseObject).where(LooseObject.object.in_(used)))


def join(session: Session, key: str, pieces: Sequence[str]) -> None:
    rows = [{"key": key, "number": number, "piece": piece} for number, piece in enumerate(pieces)]
    bulk.insert_rows(session, BlobPiece, rows)


def of_blob(session: Session, key: str) -> list[Span]:
    joined = select(Piece.key, Piece.size).join(BlobPiece, BlobPiece.piece == Piece.key)
    rows = session.execute(joined.where(BlobPiece.key == key).order_by(BlobPiece.number))
    return [Span(*row) for row in rows]


def places_of(session: Session, keys: Collection[str]) -> dict[str, Place]:
    """Of those that are stored outside the database."""
    query = select(Piece.key, Piece.store, Piece.object).where(IsAmong(Piece.key, "keys"))
    rows = session.execute(query, {"keys": list(keys)})
    return {key: Place(store, name) for key, store, name in rows if store and name}


def look_up(session: Session, spans: Sequence[Span]) -> list[bytes | Place]:
    """Each one's content, or where that is."""
    rows = _CONTENTS.rows(session, keys=list({span.key for span in spans}))
    found = {key: Place(store, name) if name else content for key, store, name, content in rows}
    if any(span.key not in found for span in spans):
        raise NotFound("a stored file was deleted while it was being read; ask for it again")
    return [found[span.key] for span in spans]


def contents(session: Session, spans: Sequence[Span]) -> list[bytes]:
    return [
        stores_of(session).get(found) if isinstance(found, Place) else found
        for found in look_up(session, spans)
    ]


def drop_abandoned_holds(session: Session) -> None:
    session.execute(delete(PieceHold).where(PieceHold.created_at < now(session) - ABANDONED_AFTER))


def unused(session: Session) -> list[Span]:
    return [Span(*row) for row in session.execute(select(Piece.key, Piece.size).where(_IS_UNUSED))]


def delete_unused(session: Session, keys: Collection[str]) -> int:
    """Those of them that are still unused. Returns their size. Their objects become loose."""
    chosen = select(Piece.key).where(Piece.key.in_(keys)).with_for_update(skip_locked=True)
    # A second statement, which sees every hold that was made before the lock.
    deleting = delete(Piece).where(Piece.key.in_(session.scalars(chosen).all()), _IS_UNUSED)
    rows = session.connection().execute(deleting.returning(Piece.size, Piece.store, Piece.object))
    deleted = rows.all()
    session.add_all(LooseObject(store=s, object=o, delete_at=Now()) for _, s, o in deleted if o)
    return sum(size for size, _, _ in deleted)


def objects_to_delete(session: Session) -> list[Place]:
    due = select(LooseObject.store, LooseObject.object).where(LooseObject.delete_at <= Now())
    return [Place(*row) for row in session.execute(due)]


def forget_object(session: Session, place: Place) -> None:
    session.execute(delete(LooseObject).filter_by(object=place.name))


def sample_places(session: Session, key: str | None = None) -> list[Place]:
    """One object in each store that has any, or any of this blob's."""
    query = select(Piece.store, func.min(Piece.object)).group_by(Piece.store)
    if key is not None:
        query = query.join(BlobPiece, BlobPiece.piece == Piece.key).where(BlobPiece.key == key)
    return [Place(store, name) for store, name in session.execute(query) if store and name]


def _renew(insert: bulk.Insert) -> bulk.Insert:
    columns = [PieceHold.holder, PieceHold.piece]
    return insert.on_conflict_do_update(index_elements=columns, set_={"created_at": Now()})


def _skip_if_stored(insert: bulk.Insert) -> bulk.Insert:
    return insert.on_conflict_do_nothing(index_elements=[Piece.key])
