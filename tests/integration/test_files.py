import hashlib
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import func, select, update

from tunefleet.core.limits import PIECE_BYTES
from tunefleet.errors import NotFound
from tunefleet_db.columns import now
from tunefleet_db.files import Files, Stored
from tunefleet_db.queries import blobs, pieces
from tunefleet_db.tables import Piece, PieceHold

LARGE = random.Random(0).randbytes(PIECE_BYTES + 1000)


@pytest.fixture
def files(database):
    return Files(database)


@pytest.fixture
def store(files, tmp_path):
    def store(content, cuts=()):
        (path := tmp_path / "file").write_bytes(content)
        return files.store(path, cuts)

    return store


def attach(database, stored):
    with database.write() as session:
        return stored.attach(session)


def release(database, key):
    with database.write() as session:
        blobs.release(session, [key])


def stored_bytes(database):
    with database.read() as session:
        return session.scalar(select(func.coalesce(func.sum(Piece.size), 0)))


@pytest.mark.parametrize(
    ("size", "cuts"), [(0, []), (3000, range(-1, 4000, 2)), (len(LARGE), [7, 7, 0])]
)
def test_a_file_comes_back_whole_and_goes_whole(database, files, store, tmp_path, size, cuts):
    keys = {attach(database, store(LARGE[:size], cuts)) for _ in range(2)}

    (key,) = keys
    files.fetch(key, tmp_path / "fetched")
    assert (tmp_path / "fetched").read_bytes() == LARGE[:size]
    assert files.size(key) == size
    assert max(map(len, files.chunks(key))) <= PIECE_BYTES
    with database.read() as session:
        assert blobs.get(session, key) == LARGE[:size]
    release(database, key)
    assert stored_bytes(database) == files.sweep()
    assert stored_bytes(database) == 0
    with pytest.raises(NotFound, match="has been deleted"):
        next(files.chunks(key))


def test_files_share_what_lies_between_their_cuts(database, files, store):
    tensor = LARGE[:5000]
    first = attach(database, store(b"header" + tensor, [6]))
    second = attach(database, store(b"code" + tensor + b"end", [4, 5004]))

    assert stored_bytes(database) == len(tensor) + len(b"headercodeend")
    release(database, first)
    assert files.sweep() == len(b"header")
    assert b"".join(files.chunks(second)) == b"code" + tensor + b"end"


def test_a_shared_piece_outlives_a_release_before_it_is_joined(database, files, store):
    first, second = attach(database, store(b"shared")), store(b"shared and more", [6])

    release(database, first)

    assert files.sweep() == 0
    assert b"".join(files.chunks(attach(database, second))) == b"shared and more"


def test_a_dead_writers_pieces_go_after_a_day(database, files, store):
    store(b"orphan")
    assert files.sweep() == 0

    with database.write() as session:
        session.execute(update(PieceHold).values(created_at=now(session) - timedelta(hours=25)))

    assert files.sweep() == len(b"orphan")


def test_writers_and_sweeps_of_the_same_pieces_do_not_disturb_each_other(database, files, tmp_path):
    def work(number):
        (path := tmp_path / str(number)).write_bytes(content := b"onetwo%d" % number)
        for _ in range(10):
            key = attach(database, files.store(path, [3, 6]))
            assert b"".join(files.chunks(key)) == content
            release(database, key)
            files.sweep()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))

    files.sweep()
    assert stored_bytes(database) == 0


@pytest.mark.parametrize("is_joined_first", [False, True])
def test_a_blob_may_be_stored_both_in_parts_and_in_pieces(database, files, store, is_joined_first):
    content = LARGE[: 2 * blobs.PART_BYTES + 1]
    key, written = hashlib.sha256(content).hexdigest(), store(content)

    with database.write() as session:
        if not is_joined_first:
            blobs.put(session, content)
        Stored(key, written.holder, written.spans).attach(session)
        blobs.put(session, content)
        assert bool(pieces.of_blob(session, key)) == is_joined_first
        assert blobs.get(session, key) == content

    assert b"".join(files.chunks(key)) == content
