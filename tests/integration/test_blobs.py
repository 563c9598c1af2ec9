import hashlib
import random

import pytest
from sqlalchemy import func, select, text

from tunefleet_db import schema
from tunefleet_db.queries import blobs
from tunefleet_db.tables import BlobPart

LARGE = random.Random(0).randbytes(2 * blobs.PART_BYTES + 1)


@pytest.mark.parametrize("size", [0, blobs.PART_BYTES, len(LARGE)])
def test_a_blob_stored_twice_comes_back_whole_and_goes_whole(database, size):
    for _ in range(2):
        with database.write() as session:
            key = blobs.put(session, LARGE[:size])

    with database.write() as session:
        assert blobs.get(session, key) == LARGE[:size]
        assert not blobs.is_upload(session, key)
        assert blobs.release(session, [key]) == size
        assert session.scalar(select(func.count()).select_from(BlobPart)) == 0


def test_a_large_blob_from_before_parts_survives_being_stored_again(empty_database):
    schema.migrate(empty_database, "0001")
    key = hashlib.sha256(LARGE).hexdigest()
    with empty_database.write(notify=False) as session:
        row = text("INSERT INTO blobs VALUES (:key, FALSE, :content, CURRENT_TIMESTAMP)")
        session.execute(row, {"key": key, "content": LARGE})

    schema.migrate(empty_database)

    with empty_database.write() as session:
        assert blobs.get(session, blobs.put(session, LARGE)) == LARGE
        assert blobs.release(session, [key]) == len(LARGE)
