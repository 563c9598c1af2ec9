"""Large files on their way to the API, and back."""

import hashlib
import io
import random
import tempfile
import zipfile

import httpx
import pytest
from sqlalchemy import func, select

from tests.support.api import measured_job, upload
from tests.support.program import matmul
from tests.support.relay import relaying
from tests.support.waiting import wait_for
from tunefleet.client import uploading
from tunefleet.client.connection import Connection
from tunefleet.client.uploading import Uploader
from tunefleet.core.limits import PIECE_BYTES
from tunefleet.errors import BadInput, NotFound, TooLarge, Unreachable
from tunefleet.formats.uploads import Outgoing
from tunefleet_db.files import Files
from tunefleet_db.tables import Blob, Piece
from tunefleet_scheduler.api.intake import contents
from tunefleet_scheduler.api.routes import upload_routes
from tunefleet_scheduler.kinds.interface import Exports
from tunefleet_scheduler.kinds.operator_job import OperatorJob

LARGE = random.Random(0).randbytes(2 * PIECE_BYTES + 1000)
HEADERS_BYTES = 10_000

pytestmark = pytest.mark.parametrize("backend", ["sqlite"])


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def stored(database, key):
    return b"".join(Files(database).chunks(key))


def count(database, table):
    with database.read() as session:
        return session.scalar(select(func.count()).select_from(table))


@pytest.fixture
def relay(api):
    with relaying(api.url) as running:
        yield running


@pytest.fixture
def connection(api, relay):
    with Connection(relay.url, api.token, use_proxy=False) as opened:
        yield opened


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights.bin").write_bytes(LARGE)
    return Outgoing.of_file(tmp_path / "weights.bin")


def test_an_upload_that_is_there_is_renewed_and_not_sent(api, database, relay, connection, file):
    def age():
        with database.read() as session:
            return session.get_one(Blob, file.id).created_at

    assert upload(api, LARGE) == sha256(LARGE) == file.id
    before = age()

    Uploader(connection, progress=True).send([file])

    assert relay.sent < HEADERS_BYTES
    assert age() > before
    assert stored(database, file.id) == LARGE
    pruned = api.http.post("/v1/prune", params={"days": 0}).json()
    assert (pruned["uploads"], pruned["bytes"], count(database, Piece)) == (1, len(LARGE), 0)


def test_an_upload_survives_a_dropped_connection(database, relay, connection, file, capsys):
    cuts = iter([True])
    relay.drops = lambda: relay.sent > 1.5 * PIECE_BYTES and next(cuts, False)

    Uploader(connection, progress=True).send([file])

    assert stored(database, file.id) == LARGE
    assert relay.sent < len(LARGE) + PIECE_BYTES
    said = capsys.readouterr()
    assert "tries again" in said.err
    assert said.err.splitlines()[-1] == "Uploading weights.bin: 16 of 16 MiB (100%)"
    assert said.out == ""


def test_a_later_command_sends_only_what_is_missing(
    api, database, relay, connection, file, monkeypatch, capsys
):
    monkeypatch.setattr(uploading, "PATIENCE_S", 0)
    relay.drops = lambda: relay.sent > 1.5 * PIECE_BYTES
    with pytest.raises(Unreachable, match="What has arrived is kept"):
        Uploader(connection, progress=False).send([file])
    api.http.post("/v1/prune", params={"days": 0})
    relay.sent, relay.drops = 0, lambda: False

    Uploader(connection, progress=False).send([file])

    assert stored(database, file.id) == LARGE
    assert relay.sent < len(LARGE) - PIECE_BYTES + HEADERS_BYTES
    assert "Uploading" not in capsys.readouterr().err


def test_nothing_is_stored_under_a_hash_that_it_does_not_have(database, connection, file):
    file.source.write_bytes(bytes(len(LARGE)))

    with pytest.raises(BadInput, match="may have changed"):
        Uploader(connection, progress=False).send([file])
    with pytest.raises(BadInput, match="its SHA-256 is not"):
        connection.upload_piece(file.id, sha256(b"one"), b"other")

    assert count(database, Blob) == 0


def test_an_upload_past_the_limit_leaves_nothing(api, database, connection, monkeypatch):
    monkeypatch.setattr(upload_routes, "MAX_UPLOAD_BYTES", 2 * PIECE_BYTES)

    assert api.http.post("/v1/uploads", content=iter([LARGE])).status_code == 413
    assert Files(database).sweep() >= PIECE_BYTES
    assert count(database, Piece) == 0

    connection.upload_piece(sha256(b""), key := sha256(LARGE[:10_000]), LARGE[:10_000])
    with pytest.raises(BadInput, match="add up to over the limit"):
        connection.offer_upload(sha256(b""), [key] * 2000)


def test_an_old_server_gets_whole_files_or_a_refusal(database, connection, file, monkeypatch):
    def no_such_route(*_):
        raise NotFound("Not Found")

    monkeypatch.setattr(connection, "offer_upload", no_such_route)

    Uploader(connection, progress=False).send([file])

    assert stored(database, file.id) == LARGE
    with pytest.raises(BadInput, match=r"older than this client.*weights inside"):
        Uploader(connection, progress=False).send([file], needs_new_server=True)
    with pytest.raises(TooLarge, match="older than this client, and takes 512 MiB"):
        Uploader(connection, progress=False).send([Outgoing(file.id, 1 << 30, "big", b"")])


def test_what_is_read_whole_is_refused_by_its_size(api, monkeypatch):
    key = upload(api, LARGE)
    monkeypatch.setattr(contents, "MAX_READ_BYTES", PIECE_BYTES)
    monkeypatch.delattr(Files, "chunks")

    for path, body in (
        ("/v1/jobs", {"workloads": [matmul(8, 8, 8)], "plugins": [key]}),
        ("/v1/jobs", {"workloads": [matmul(8, 8, 8, inputs=key)]}),
        ("/v1/imports", {"workloads": key, "records": key}),
    ):
        refused = api.http.post(path, json=body)
        assert (refused.status_code, "over the limit of" in refused.text) == (422, True)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def large_export(api, database, monkeypatch):
    def write(_, folder):
        (folder / "made.json").write_bytes(b"made")
        return {"made.json": folder / "made.json"}

    measured_job(database)
    exports = Exports(write=write, blobs={"large.bin": upload(api, LARGE)})
    monkeypatch.setattr(OperatorJob, "exports", lambda *_: exports)


def test_an_export_streams_large_files(large_export, api, relay, connection, tmp_path, scratch):
    names = connection.export_to("job", tmp_path / "out", "")

    archive = zipfile.ZipFile(io.BytesIO(connection.export("job")))
    assert archive.getinfo("large.bin").compress_type == zipfile.ZIP_STORED
    assert (archive.read("large.bin"), archive.read("made.json")) == (LARGE, b"made")
    assert names == sorted(archive.namelist())
    for name in ("large.bin", "made.json", "kernel.so", "database_workload.json"):
        assert (tmp_path / "out" / name).read_bytes() == archive.read(name)
    for name in ("kernel.so", "made.json"):
        relay.received = 0
        assert connection.export_to("job", tmp_path / name, "", [name]) == [name]
        assert relay.received < HEADERS_BYTES
    wait_for(lambda: not any(scratch.iterdir()), "the temporary files to go")


@pytest.mark.parametrize("fault", ["the connection", "the server"])
def test_an_export_that_breaks_off_writes_nothing(
    large_export, api, relay, connection, tmp_path, scratch, monkeypatch, fault
):
    def chunks(*_):
        yield LARGE[:PIECE_BYTES]
        raise NotFound("deleted meanwhile")

    if fault == "the server":
        monkeypatch.setattr(Files, "chunks", chunks)
        with pytest.raises(httpx.RemoteProtocolError):
            api.http.get("/v1/jobs/job/export")
    else:
        relay.drops = lambda: relay.received > PIECE_BYTES

    with pytest.raises(Unreachable, match="was cut off"):
        connection.export_to("job", tmp_path / "out", "")

    assert list((tmp_path / "out").iterdir()) == []
    wait_for(lambda: not any(scratch.iterdir()), "the temporary files to go")
