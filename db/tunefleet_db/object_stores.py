"""Where large pieces go instead of the database: a folder, or an S3-compatible store."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import parse_qsl, urlsplit

from sqlalchemy.orm import Session

from tunefleet.errors import TunefleetError
from tunefleet.service.settings import Settings
from tunefleet_db.outages import StoreDown

_SMALLEST_OBJECT_BYTES = 256 << 10
_EXPLAINED = {
    "AccessDenied": "AccessDenied: the bucket is missing, or the keys may not use it",
    "NoSuchBucket": "NoSuchBucket: the bucket must be created first",
    "InvalidAccessKeyId": "InvalidAccessKeyId: it does not know the access key",
    "SignatureDoesNotMatch": "SignatureDoesNotMatch: the secret key is wrong",
    "InvalidCertificate": "its certificate is not trusted",
    "InvalidContentType": "it does not speak TLS, so the endpoint may need http://",
    "dns error": "its host name is not known",
    "ConnectionRefused": "Connection refused",
    "TimedOut": "timed out",
}
_CAUSES = (
    r"<Code>(\w+)</Code>",
    r"status code: (\d+[\w ]*)",
    f"({'|'.join(_EXPLAINED)}|Connection refused|timed out|redirect)",
)


class ObjectLost(TunefleetError):
    """The store answers, so waiting would not help."""


class Place(NamedTuple):
    store: str
    name: str
    """The SHA-256 of its content, a dot, and a word that makes it unique."""


class _Store(Protocol):
    def put(self, name: str, content: bytes) -> None: ...

    def get(self, name: str) -> bytes:
        """Raises `FileNotFoundError`."""

    def find(self, name: str) -> None:
        """Like `get`, without the content."""

    def delete(self, name: str) -> None: ...


class ObjectStores:
    """The store of the settings, and those that earlier settings named."""

    def __init__(self, settings: Settings) -> None:
        self.url = settings.blob_url
        self._settings = settings
        self._opened: dict[str, _Store] = {}

    def new_place(self, key: str, size: int) -> Place | None:
        """None for what belongs in the database."""
        if self.url is None or size < _SMALLEST_OBJECT_BYTES:
            return None
        return Place(self.url, f"{key}.{uuid.uuid4().hex[:16]}")

    def put(self, place: Place, content: bytes) -> None:
        with self._using(place.store) as store:
            store.put(place.name, content)

    def get(self, place: Place) -> bytes:
        outage = None
        for url in self._candidates(place):
            try:
                with self._using(url) as store, suppress(FileNotFoundError):
                    return _verified(store.get(place.name), Place(url, place.name))
            except StoreDown as error:
                outage = outage or error
        raise outage or ObjectLost(
            f"the blob store at {place.store} has no object {place.name}; see that every service "
            "reaches the same store, restore it from a backup, or send the job's files again"
        )

    def lost(self, places: Iterable[Place]) -> set[Place]:
        """Those that no store gives. Only an outage of today's store is worth waiting for."""
        down: set[str] = set()

        def is_in(url: str, name: str) -> bool:
            try:
                with self._using(url) as store, suppress(FileNotFoundError):
                    store.find(name)
                    return True
            except StoreDown:
                if url == self.url:
                    raise
                down.add(url)
            return False

        return {
            place
            for place in places
            if not any(is_in(url, place.name) for url in self._candidates(place) if url not in down)
        }

    def delete(self, place: Place) -> None:
        for url in self._candidates(place):
            with self._using(url) as store, suppress(FileNotFoundError):
                store.delete(place.name)

    def check(self) -> None:
        """Write, read and delete an object."""
        content = b"tunefleet"
        if place := self.new_place(hashlib.sha256(content).hexdigest(), _SMALLEST_OBJECT_BYTES):
            self.put(place, content)
            self.get(place)
            self.delete(place)

    def _candidates(self, place: Place) -> list[str]:
        """Today's store is first, since the objects may have been moved to it."""
        return list(dict.fromkeys([self.url or place.store, place.store]))

    @contextmanager
    def _using(self, url: str) -> Iterator[_Store]:
        try:
            if url not in self._opened:
                is_bucket = url.startswith("s3://")
                self._opened[url] = _Bucket(url, self._settings) if is_bucket else _Folder(url)
            yield self._opened[url]
        except OSError as error:
            is_earlier = self.url not in (None, url)
            raise StoreDown(url, error.strerror or str(error), is_earlier) from error


def stores_of(session: Session) -> ObjectStores:
    stores: ObjectStores = session.info["database"].object_stores
    return stores


def _verified(content: bytes, place: Place) -> bytes:
    if not place.name.startswith(hashlib.sha256(content).hexdigest()):
        raise ObjectLost(
            f"the object {place.name} in the blob store at {place.store} is damaged; "
            "restore it from a backup, or delete it and send the job's files again"
        )
    return content


class _Folder:
    """Not obstore's, which does not wait for the disk before the database names an object."""

    def __init__(self, url: str) -> None:
        self._path = Path(url.removeprefix("file://"))

    def put(self, name: str, content: bytes) -> None:
        with suppress(FileExistsError):
            self._path.mkdir(parents=True)
        with (self._path / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        folder = os.open(self._path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def get(self, name: str) -> bytes:
        return self._existing(name).read_bytes()

    def find(self, name: str) -> None:
        self._existing(name).stat()

    def delete(self, name: str) -> None:
        self._existing(name).unlink()

    def _existing(self, name: str) -> Path:
        # If the folder itself is missing, the object may be on a volume that will come back.
        if not self._path.is_dir():
            raise OSError("the folder is missing")
        return self._path / name


class _Bucket:
    """Its errors are `OSError`s too."""

    def __init__(self, url: str, settings: Settings) -> None:
        from obstore.store import S3Store

        if settings.blob_access_key is None or settings.blob_secret_key is None:
            raise OSError("TUNEFLEET_BLOB_ACCESS_KEY and TUNEFLEET_BLOB_SECRET_KEY are not set")
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query))
        region = options.get("region", "us-east-1")
        with self._translated():
            self._store = S3Store(
                parts.netloc,
                prefix=parts.path.strip("/") or None,
                endpoint=options.get("endpoint", f"https://s3.{region}.amazonaws.com"),
                region=region,
                access_key_id=settings.blob_access_key.get_secret_value(),
                secret_access_key=settings.blob_secret_key.get_secret_value(),
                client_options={"allow_http": True, "timeout": timedelta(seconds=120)},
                # Callers wait out a longer outage, and say so meanwhile.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )

    def put(self, name: str, content: bytes) -> None:
        with self._translated():
            self._store.put(name, content, use_multipart=False)

    def get(self, name: str) -> bytes:
        with self._translated():
            return self._store.get(name).bytes().to_bytes()

    def find(self, name: str) -> None:
        # The refusal of a HEAD request would not say why.
        with self._translated():
            self._store.get_range(name, start=0, end=1)

    def delete(self, name: str) -> None:
        with self._translated():
            self._store.delete(name)

    @staticmethod
    @contextmanager
    def _translated() -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            # The whole text names the host, and has a time that would make each cause new.
            causes = (found[1] for each in _CAUSES if (found := re.search(each, str(error))))
            cause = next(causes, "the connection failed")
            is_missing = isinstance(error, FileNotFoundError) and cause != "NoSuchBucket"
            said = _EXPLAINED.get(cause, cause)
            raise (FileNotFoundError if is_missing else OSError)(said) from error
