"""The benchmark of large stores writes rows itself, so it can fall behind the schema unseen."""

import pytest

from benchmarks.scale import history


@pytest.mark.long
def test_every_request_is_answered_from_a_made_up_store(tmp_path):
    found = history.compare(tmp_path, sizes=(2000, 3000), rounds=1)

    assert set(found) == {
        "submit",
        "next batch, of a tuned task",
        "next batch, of a new task",
        "status",
        "best record (export)",
    }
