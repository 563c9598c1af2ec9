"""Large pieces in a folder, and in a real S3-compatible store."""

import logging
import random
import shutil
import uuid
from pathlib import Path

import pytest
from obstore.store import LocalStore
from sqlalchemy import func, select

from tests.support.relay import relaying
from tests.support.seaweed import KEYS
from tunefleet.client.connection import Connection
from tunefleet.client.uploading import Uploader
from tunefleet.core.limits import PIECE_BYTES
from tunefleet.errors import BadInput
from tunefleet.formats.uploads import Outgoing
from tunefleet.service.settings import Settings, load_settings
from tunefleet_db.files import Files
from tunefleet_db.object_stores import ObjectLost, ObjectStores
from tunefleet_db.outages import StoreDown
from tunefleet_db.queries import blobs
from tunefleet_db.tables import LooseObject, Piece

LARGE = random.Random(0).randbytes(PIECE_BYTES + (300 << 10))
HEADERS_BYTES = 10_000

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


class Store:
    def __init__(self, url, objects):
        self.url, self.objects = url, objects

    def names(self):
        return sorted(each["path"] for each in self.objects.list().collect())


@pytest.fixture
def folder(tmp_path):
    return Store(str(tmp_path / "blobs"), LocalStore(tmp_path / "blobs", mkdir=True))


@pytest.fixture
def bucket(seaweed):
    return Store(seaweed.url(prefix := uuid.uuid4().hex), seaweed.objects(prefix))


@pytest.fixture(params=["folder", "bucket"])
def store(request, database):
    use(database, (chosen := request.getfixturevalue(request.param)).url)
    return chosen


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights.bin").write_bytes(LARGE)
    return tmp_path / "weights.bin"


def use(database, url, **keys):
    database.object_stores = ObjectStores(Settings(blob_url=url, **KEYS | keys))


def keep(database, path, cuts=()):
    stored = Files(database).store(path, cuts)
    with database.write() as session:
        return stored.attach(session)


def read(database, key):
    return b"".join(Files(database).chunks(key))


def release(database, key):
    with database.write() as session:
        blobs.release(session, [key])


def in_database(database):
    with database.read() as session:
        return session.scalar(select(func.coalesce(func.sum(func.length(Piece.content)), 0)))


def loose(database):
    with database.read() as session:
        return session.scalar(select(func.count()).select_from(LooseObject))


def test_only_large_pieces_go_there_and_they_go_with_their_file(database, store, file):
    (key,) = {keep(database, file, [100]) for _ in range(2)}

    assert (read(database, key), in_database(database), len(store.names())) == (LARGE, 100, 2)
    assert (Files(database).sweep(), loose(database), len(store.names())) == (0, 0, 2)
    release(database, key)
    assert (Files(database).sweep(), loose(database), store.names()) == (len(LARGE), 0, [])


def test_a_damaged_object_is_not_served_and_a_lost_one_is_written_again(database, store, file):
    key, (name, other) = keep(database, file), store.names()

    store.objects.put(name, b"something else")
    with pytest.raises(ObjectLost, match=f"{name}.* is damaged"):
        read(database, key)
    store.objects.delete(name)
    with pytest.raises(ObjectLost, match=f"has no object {name}"):
        read(database, key)

    assert keep(database, file) == key
    Files(database).sweep()
    assert (read(database, key), len(store.names()), loose(database)) == (LARGE, 2, 0)
    assert other in store.names()


@on_sqlite
def test_files_stay_readable_as_the_store_changes(database, folder, bucket, file):
    contents = {}
    for number, url in enumerate([None, folder.url, bucket.url]):
        use(database, url)
        file.write_bytes(content := LARGE[number : 300 << 10])
        contents[keep(database, file)] = content
        assert {key: read(database, key) for key in contents} == contents
    assert len(folder.names()) == len(bucket.names()) == 1

    moved = Path(folder.url).rename(file.with_name("moved"))
    with pytest.raises(StoreDown, match=r"earlier blob store.*folder is missing.*copy its objects"):
        read(database, list(contents)[1])
    for path in moved.iterdir():
        bucket.objects.put(path.name, path.read_bytes())

    assert {key: read(database, key) for key in contents} == contents
    for key in contents:
        release(database, key)
    Files(database).sweep()
    assert bucket.names() == []


@on_sqlite
@pytest.mark.parametrize("then", ["a bucket", "the database"])
def test_an_upload_is_sent_again_only_if_its_store_is_gone(
    api, database, folder, bucket, file, then
):
    with relaying(api.url) as relay, Connection(relay.url, api.token, False) as connection:

        def sent():
            relay.sent = 0
            Uploader(connection, progress=False).send([Outgoing.of_file(file)])
            assert read(database, Outgoing.of_file(file).id) == LARGE
            return relay.sent

        use(database, folder.url)
        assert sent() > len(LARGE)
        use(database, bucket.url if then == "a bucket" else None)
        assert sent() < HEADERS_BYTES
        shutil.rmtree(folder.url)
        assert sent() > len(LARGE)
        assert sent() < HEADERS_BYTES

    assert api.http.post("/v1/prune", params={"days": 0}).json()["bytes"] == len(LARGE)


@on_sqlite
def test_an_outage_loses_nothing_and_is_told_once(api, database, seaweed, file, caplog):
    bucket, files = Store(None, seaweed.objects("outage")), Files(database)
    with relaying(seaweed.endpoint) as relay:
        use(database, seaweed.url("outage", endpoint=relay.url))
        key = keep(database, file)

        relay.drops = lambda: True
        for attempt in (lambda: read(database, key), lambda: keep(database, file)):
            with pytest.raises(StoreDown):
                attempt()
        refused = api.http.post("/v1/uploads", content=LARGE[1 : 300 << 10])
        relay.drops = lambda: False
        assert read(database, key) == LARGE

        relay.drops = lambda: True
        release(database, key)
        with caplog.at_level(logging.WARNING, "tunefleet_db.files"):
            assert (files.sweep(), files.sweep(), len(bucket.names())) == (len(LARGE), 0, 2)
        relay.drops = lambda: False
        files.sweep()

    assert (refused.status_code, "127.0.0.1" in refused.text) == (503, False)
    assert "blob store cannot be used" in refused.text
    assert (caplog.text.count("will be deleted later"), bucket.names()) == (1, [])


@on_sqlite
def test_a_wrong_setting_is_named(database, seaweed, file):
    tls = seaweed.endpoint.replace("http", "https")
    for url, keys, said in [
        (seaweed.url("a", bucket="blob"), {}, "the bucket is missing"),
        (seaweed.url("a"), {"blob_secret_key": "wrong"}, "the secret key is wrong"),
        (seaweed.url("a"), {"blob_access_key": "wrong"}, "does not know the access key"),
        (seaweed.url("a"), {"blob_secret_key": None}, "SECRET_KEY are not set"),
        (seaweed.url("a", endpoint=tls), {}, "may need http://"),
        (str(file), {}, "Not a directory"),
    ]:
        use(database, url, **keys)
        with pytest.raises(StoreDown, match=said):
            database.object_stores.check()


@pytest.mark.parametrize(
    "setting",
    [
        {"blob_url": "s3:/blobs"},
        {"blob_url": "gs://blobs"},
        {"blob_url": "s3://key:secret@blobs"},
        {"blob_url": "s3://blobs/a//b"},
        {"blob_url": "s3://blobs/../b"},
        {"blob_url": "s3://blobs?endpoint=store:8333"},
        {"blob_url": "s3://blobs?endpoint=http://store:83333"},
        {"blob_url": "s3://blobs?region=eu%20west"},
        {"blob_url": "s3://blobs?secret=x"},
        {"blob_access_key": "two\nlines"},
    ],
)
def test_a_setting_that_cannot_be_right_is_refused_as_it_is_read(setting):
    ((name, value),) = setting.items()

    with pytest.raises(BadInput, match=name.upper()) as refusal:
        load_settings(**setting)

    assert value not in str(refusal.value)
