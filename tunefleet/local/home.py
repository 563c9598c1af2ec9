"""`TUNEFLEET_HOME`: the admin token, and the cluster that is running there."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from tunefleet.errors import BadInput, Conflict
from tunefleet.protocol.access import new_token
from tunefleet.service.settings import Settings

if sys.platform != "win32":
    import fcntl

_POLL_S = 0.05
_LOCK_ATTEMPTS = 4


class ClusterBusy(Conflict):
    """Another cluster holds this home."""

    exit_code = 2


class Running(BaseModel):
    url: str
    token: str
    database_url: str
    broker_url: str
    blob_store: dict[str, str] = {}
    flower_url: str | None = None
    temporary: bool = False
    """It stops with the command that started it."""
    cores: str | None = None
    """Its CPU device's."""


class Home:
    def __init__(self, settings: Settings) -> None:
        self.path = settings.home
        self.log_file = self.path / "cluster.log"
        self._settings = settings
        self._record = self.path / "cluster.json"
        self._asked_for = self.path / "asked-for"

    @property
    def has_run(self) -> bool:
        """Whether it has ever had a cluster."""
        return (self.path / "cluster.lock").exists()

    def admin_token(self) -> str:
        """The one that was set, else the one stored here, which is generated on first use."""
        if self._settings.admin_token is not None:
            return self._settings.admin_token.get_secret_value()
        stored = self.path / "admin-token"
        if not stored.exists():
            draft = self._write_draft(f"{new_token()}\n")
            # A link, so that of two processes that get here at once, both keep the first's token.
            with suppress(FileExistsError):
                os.link(draft, stored)
            draft.unlink()
        if not (token := stored.read_text().strip()):
            raise BadInput(f"{stored} is empty; delete it to have a new token generated")
        return token

    def running(self) -> Running | None:
        """A record whose lock is free was left by a cluster that was killed."""
        while sys.platform == "linux" and self._is_locked():
            with suppress(FileNotFoundError):
                return Running.model_validate_json(self._record.read_bytes())
            # It is starting or stopping.
            time.sleep(_POLL_S)
        return None

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._lock_file("cluster.lock") as lock:
            # More than once, because `running` holds it for an instant.
            for _ in range(_LOCK_ATTEMPTS):
                if _try_lock(lock, fcntl.LOCK_EX):
                    break
                time.sleep(_POLL_S)
            else:
                raise ClusterBusy(
                    f"a cluster is already running in {self.path}; use it, stop it, "
                    "or set another TUNEFLEET_HOME"
                )
            self.withdraw()
            try:
                yield
            finally:
                self.withdraw()

    @contextmanager
    def working_folders(self) -> Iterator[None]:
        """Emptied for each cluster.

        An earlier run's messages mean nothing: the scheduler sends again what is still due. And a
        killed Celery worker leaves temporary files.
        """
        folders = self.path / "broker", self.path / "tmp", self._asked_for
        try:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
                with self._usable():
                    folder.mkdir(exist_ok=True)
            yield
        finally:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def ask_for(self, job_id: str) -> None:
        """Have the temporary cluster run this job, even if the job is older than the cluster."""
        with suppress(OSError):
            (self._asked_for / job_id).touch()

    def jobs_asked_for(self) -> list[str]:
        with suppress(OSError):
            return [path.name for path in self._asked_for.iterdir()]
        return []

    def announce(self, running: Running) -> None:
        self._write_draft(running.model_dump_json()).replace(self._record)

    def withdraw(self) -> None:
        # If it stays, as on a disk that has turned read-only, the free lock shows it to be stale.
        with suppress(OSError):
            self._record.unlink()

    @contextmanager
    def visit(self) -> Iterator[Running | None]:
        """The running cluster. If `tune` started it, it stays up until its visitors have left."""
        if (running := self.running()) is None:
            yield None
            return
        with self._lock_file("visitors.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if self._record.exists():
                yield running
                return
        with self.visit() as successor:
            yield successor

    def wait_for_visitors(self, meanwhile: Callable[[], None]) -> None:
        """Then withdraws the cluster, so that no others come."""
        with self._lock_file("visitors.lock") as lock:
            while not _try_lock(lock, fcntl.LOCK_EX):
                meanwhile()
                time.sleep(_POLL_S)
            self.withdraw()

    def _is_locked(self) -> bool:
        try:
            with (self.path / "cluster.lock").open("rb") as lock:
                return not _try_lock(lock, fcntl.LOCK_SH)
        except OSError:
            return False

    def _lock_file(self, name: str) -> IO[bytes]:
        with self._usable():
            return (self.path / name).open("ab")

    def _write_draft(self, text: str) -> Path:
        draft = self.path / f".draft-{secrets.token_hex(8)}"
        with self._usable():
            draft.touch(mode=0o600)
            try:
                draft.write_text(text)
            except OSError:
                draft.unlink()
                raise
        return draft

    @contextmanager
    def _usable(self) -> Iterator[None]:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise BadInput(
                f"{self.path} cannot be used ({error.strerror}); set another TUNEFLEET_HOME"
            ) from None


def _try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
