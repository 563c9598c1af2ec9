"""A Celery broker in a folder, for the embedded cluster.

Kombu's own file-system transport shows a message's file before it is written, and a worker that
reads it then dies. Here each queue is a folder, and messages are published and claimed by rename.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import Any
from urllib.parse import quote

from kombu.transport import filesystem
from kombu.utils.json import dumps, loads

_UNREAD_MESSAGES = 1000


class Channel(filesystem.Channel):  # type: ignore[misc]
    @property
    def root(self) -> Path:
        return Path(self.transport_options["folder"])

    @property
    def control_folder(self) -> Path:
        return self._folder("exchanges")

    def _put(self, queue: str, payload: dict[str, Any], **_: object) -> None:
        # A listener that has died leaves its queue bound, and the folder would grow for ever.
        if self._size(queue) >= _UNREAD_MESSAGES:
            return
        name = f"{time.time_ns():020d}-{uuid.uuid4().hex}"
        draft = self.root / "drafts" / name
        try:
            self._folder(draft.parent.name)
            draft.write_text(dumps(payload))
            draft.rename(self._folder(_folder_name(queue)) / name)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            # The scheduler sends a batch again. A worker must not stop for one of Flower's events.
            if "task" in payload.get("headers", {}):
                raise

    def _put_fanout(self, exchange: str, payload: dict[str, Any], *_: object, **__: object) -> None:
        for binding in self.get_table(exchange):
            self._put(binding.queue, payload)

    def _get(self, queue: str) -> Any:
        for message in self._messages(queue):
            # Another has claimed it, or the disk cannot be written just now.
            with suppress(OSError):
                claimed = self._folder("claimed") / message.name
                text = message.rename(claimed).read_text()
                claimed.unlink()
                return loads(text)
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._messages(queue))

    def _purge(self, queue: str) -> int:
        messages = self._messages(queue)
        for message in messages:
            message.unlink(missing_ok=True)
        return len(messages)

    def _queue_bind(self, *binding: Any) -> None:
        with self._exchanges_locked():
            super()._queue_bind(*binding)

    def get_table(self, exchange: str) -> Any:
        with self._exchanges_locked():
            return super().get_table(exchange)

    @contextmanager
    def _exchanges_locked(self) -> Iterator[None]:
        """Kombu creates an exchange's file empty, and only then locks it."""
        with (self.control_folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _messages(self, queue: str) -> list[Path]:
        folder = os.path.join(self.transport_options["folder"], _folder_name(queue))  # noqa: PTH118
        try:
            # Polled 100 times a second, where pathlib's cost shows.
            return [Path(folder, name) for name in sorted(os.listdir(folder))]  # noqa: PTH208
        except FileNotFoundError:
            return []

    def _folder(self, name: str) -> Path:
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder


class Transport(filesystem.Transport):  # type: ignore[misc]
    Channel = Channel
    polling_interval = 0.01
    # A worker then connects again, until the disk has room.
    connection_errors = (*filesystem.Transport.connection_errors, OSError)

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        # A worker notices a shutdown only between two of these calls.
        super().drain_events(connection, timeout=min(timeout or 0.2, 0.2))


def _folder_name(queue: str) -> str:
    return f"queue-{quote(queue, safe='')}"
