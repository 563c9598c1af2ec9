"""Stores and fetches files of any size, with flat memory and only short transactions.

A file becomes a joined blob: a list of pieces, which it shares with any other file that has them.
Its writer holds each piece until the blob joins it, so no sweep can take one in between.
"""

import hashlib
import logging
import uuid
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sqlalchemy.orm import Session

from tunefleet.core.limits import PIECE_BYTES
from tunefleet_db.engine import Database
from tunefleet_db.object_stores import Place
from tunefleet_db.outages import StoreDown
from tunefleet_db.queries import blobs, pieces
from tunefleet_db.queries.pieces import Span

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """A file whose pieces are written. They are kept for a day, for `attach`."""

    key: str
    holder: str
    spans: Sequence[Span]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def attach(self, session: Session, uploaded: bool = False) -> str:
        """Make it a blob, in the transaction that refers to it. Returns its key."""
        blobs.put_joined(session, self.key, self.spans, uploaded)
        pieces.let_go(session, self.holder)
        return self.key


class Files:
    """Call it outside any write transaction. In an outage it raises `DatabaseDown`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._outages_logged: set[str] = set()

    def store(self, path: Path, cuts: Sequence[int] = ()) -> Stored:
        """A new piece begins at each of `cuts`, so that files can share what lies between two."""
        holder, sizes = uuid.uuid4().hex, _piece_sizes(path.stat().st_size, cuts)
        spans: list[Span] = []
        with path.open("rb") as file:
            for group in pieces.grouped(sizes):
                contents = [file.read(size) for size in sizes[group]]
                keys = [hashlib.sha256(content).hexdigest() for content in contents]
                self.keep(holder, dict(zip(keys, contents, strict=True)))
                spans += map(Span, keys, map(len, contents))
        listing = hashlib.sha256("".join(span.key for span in spans).encode()).hexdigest()
        # The prefix keeps it apart from an upload whose content is that very list.
        return Stored(f"joined-{listing}", holder, spans)

    def keep(self, holder: str, contents: Mapping[str, bytes]) -> None:
        """Hold these pieces, by their keys, and write those that are new or lost."""
        stores, lost = self._database.object_stores, self.lost(contents)
        # Again, if another writer's piece was there, and was swept away before it could be held.
        while contents:
            with self._database.write(notify=False) as session:
                held = pieces.hold(session, holder, contents)
                contents = _without(contents, held.keys() - lost.keys())
                places = {k: p for k, c in contents.items() if (p := stores.new_place(k, len(c)))}
                pieces.announce(session, places.values())
            for key, place in places.items():
                stores.put(place, contents[key])
            if contents:
                with self._database.write(notify=False) as session:
                    pieces.add(session, contents, places, lost)
                    contents = _without(contents, pieces.hold(session, holder, contents))

    def lost(self, keys: Collection[str]) -> dict[str, Place]:
        """Those of these pieces whose objects are gone, as after a change of stores."""
        with self._database.read() as session:
            places = pieces.places_of(session, keys)
        gone = self._database.object_stores.lost(places.values())
        return {key: place for key, place in places.items() if place in gone}

    def size(self, key: str) -> int:
        with self._database.read() as session:
            return blobs.size_of(session, key)

    def chunks(self, key: str) -> Iterator[bytes]:
        """Of any blob. No transaction is open between two of them."""
        with self._database.read() as session:
            first, size = blobs.first_part(session, key)
            spans = pieces.of_blob(session, key) if size and not first else []
        if spans:
            yield from self.contents(spans)
            return
        yield first
        number, left = 0, size - len(first)
        while left > 0:
            with self._database.read() as session:
                part = blobs.later_part(session, key, number := number + 1)
            left -= len(part)
            yield part

    def require_readable(self, key: str) -> None:
        """Try each store that holds a piece of this blob."""
        with self._database.read() as session:
            places = pieces.sample_places(session, key)
        for place in places:
            self._database.object_stores.get(place)

    def contents(self, spans: Sequence[Span]) -> Iterator[bytes]:
        for group in pieces.grouped(span.size for span in spans):
            with self._database.read() as session:
                found = pieces.look_up(session, spans[group])
            for each in found:
                yield self._database.object_stores.get(each) if isinstance(each, Place) else each

    def fetch(self, key: str, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.chunks(key))

    def sweep(self) -> int:
        """Delete the pieces that deleted blobs and dead writers have left. Returns their size."""
        with self._database.write(notify=False) as session:
            pieces.drop_abandoned_holds(session)
        with self._database.read() as session:
            unused = pieces.unused(session)
        freed = 0
        for group in pieces.grouped(span.size for span in unused):
            with self._database.write(notify=False) as session:
                freed += pieces.delete_unused(session, [span.key for span in unused[group]])
        self._delete_objects()
        return freed

    def _delete_objects(self) -> None:
        with self._database.read() as session:
            due = pieces.objects_to_delete(session)
        down: set[str] = set()
        for place in (place for place in due if place.store not in down):
            try:
                self._database.object_stores.delete(place)
            except StoreDown as error:
                if str(error) not in self._outages_logged:
                    log.warning("unused objects will be deleted later: %s", error)
                self._outages_logged.add(str(error))
                down.add(place.store)
            else:
                with self._database.write(notify=False) as session:
                    pieces.forget_object(session, place)


def _without(contents: Mapping[str, bytes], keys: Container[str]) -> dict[str, bytes]:
    return {key: content for key, content in contents.items() if key not in keys}


def _piece_sizes(size: int, cuts: Sequence[int]) -> list[int]:
    bounds = sorted({0, size, *(cut for cut in cuts if 0 < cut < size)})
    return [
        min(PIECE_BYTES, end - offset)
        for start, end in pairwise(bounds)
        for offset in range(start, end, PIECE_BYTES)
    ]
