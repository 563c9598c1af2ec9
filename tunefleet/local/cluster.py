"""Runs every service as a process on this host, and restarts those that die."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import IO, Self

from pydantic import SecretStr

from tunefleet import processes, service
from tunefleet.child.nursery import Nursery
from tunefleet.connection import Connection
from tunefleet.errors import BadInput, TunefleetError, Unreachable
from tunefleet.local.home import Home, Running, listen
from tunefleet.service import Launch, Service
from tunefleet.settings import Settings

_START_LIMIT_S = 180
_RESTART_PAUSE_S = 1.0
_MAX_QUICK_DEATHS = 5
_QUICK_DEATH_S = 10.0
_DRAIN_S = 3.0


@dataclass
class _Member:
    service: Service
    launch: Launch
    process: subprocess.Popen[bytes] | None = None
    started: float = 0.0
    quick_deaths: int = 0


class LocalCluster:
    """Start and check it from one thread: the services die with the thread that started them.

    A temporary cluster is `tune`'s. It leaves earlier jobs alone, logs to a file, and stops
    without draining.
    """

    def __init__(
        self,
        settings: Settings,
        devices: Sequence[tuple[int, ...]],
        build_workers: int = 1,
        temporary: bool = False,
    ) -> None:
        if sys.platform != "linux":
            raise BadInput("the services run only on Linux; point --server at a cluster there")
        self.home = Home(settings)
        self._settings = settings
        self._devices = devices
        self._build_workers = build_workers
        self._temporary = temporary
        self._members: list[_Member] = []
        self._log: IO[bytes] | None = None
        self._cleanup = ExitStack()
        self._is_ready = False

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.enter_context(self.home.exclusive())
            self._start(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C must not leave the clean-up half done.
        signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            self._cleanup.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def wait_until_ready(self, connection: Connection) -> None:
        deadline = time.monotonic() + _START_LIMIT_S
        while not connection.is_ready(timeout_s=0.5):
            self.check()
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"the cluster did not start in {_START_LIMIT_S} s{self._log_tail()}"
                )
            time.sleep(0.01)
        self._is_ready = True

    def check(self) -> None:
        """Restart what has died. Raises for a service that cannot start, or keeps dying."""
        for member in self._members:
            if member.process is None or (status := member.process.poll()) is None:
                continue
            lived_s = time.monotonic() - member.started
            if lived_s < _RESTART_PAUSE_S and self._is_ready:
                continue
            _end_group(member.process)
            member.process = None
            member.quick_deaths = member.quick_deaths + 1 if lived_s < _QUICK_DEATH_S else 0
            name = member.service.name.lower()
            if not self._is_ready or member.quick_deaths > _MAX_QUICK_DEATHS:
                kind = {2: BadInput, 3: Unreachable}.get(status, TunefleetError)
                raise kind(f"the {name} service stopped with status {status}{self._log_tail()}")
            notice = f"the {name} service stopped with status {status}; restarting it\n"
            os.write(self._log.fileno() if self._log else 2, notice.encode())
            self._spawn(member)

    def _start(self, cleanup: ExitStack) -> None:
        settings = self._settings
        listener = cleanup.enter_context(listen(settings.host, settings.port))
        processes.adopt_orphans()
        # One nursery for all, so that TVM is imported once.
        preload = (*service.MEASURING, *service.PARSING, *service.SEARCHING, *service.BUILDING)
        nursery = cleanup.enter_context(Nursery(preload))
        # An earlier run's messages mean nothing: the scheduler sends again what is still due.
        # And a killed Celery worker leaves temporary files.
        for name in ("broker", "tmp"):
            shutil.rmtree(self.home.path / name, ignore_errors=True)
            (self.home.path / name).mkdir()
            cleanup.callback(shutil.rmtree, self.home.path / name, ignore_errors=True)
        if self._temporary:
            self.home.log_file.unlink(missing_ok=True)
            self._log = cleanup.enter_context(self.home.log_file.open("ab"))
        token = self.home.admin_token()
        settings = settings.model_copy(update={"admin_token": SecretStr(token)})
        self._environment = settings.as_environment() | {"TMPDIR": str(self.home.path / "tmp")}

        def member(of: Service, **options: object) -> _Member:
            shared = {"supervisor_pid": os.getpid(), "nursery": nursery.address}
            return _Member(of, Launch.model_validate(shared | options))

        workers = [member(Service.MEASURE, cores=cores) for cores in self._devices]
        workers += [member(Service.BUILD) for _ in range(self._build_workers)]
        # The database's clock stamps jobs, and SQLite's rounds to the millisecond.
        since = datetime.now(UTC) - timedelta(milliseconds=2) if self._temporary else None
        self._members = [
            member(
                Service.API, listener_fd=listener.fileno(), migrate=True, await_workers=len(workers)
            ),
            member(Service.SCHEDULER, jobs_since=since),
            *workers,
        ]
        cleanup.callback(self._stop)
        for each in self._members:
            self._spawn(each)
        self.running = Running(
            url=_url_of(*listener.getsockname()[:2]),
            token=token,
            database_url=settings.database,
            broker_url=settings.broker,
        )
        self.home.announce(self.running)
        cleanup.callback(self.home.withdraw)

    def _spawn(self, member: _Member) -> None:
        descriptor = member.launch.listener_fd
        member.started = time.monotonic()
        member.process = subprocess.Popen(
            member.launch.command(member.service),
            env=self._environment,
            pass_fds=[] if descriptor is None else [descriptor],
            stdin=subprocess.DEVNULL,
            stdout=self._log or sys.stderr,
            stderr=self._log,
            # Ctrl-C then reaches only this process, which stops the rest in order.
            start_new_session=True,
        )

    def _stop(self) -> None:
        alive = [member.process for member in self._members if member.process is not None]
        # Killing is safe at any moment, since the database is the truth. Draining only saves
        # the results of the batches in hand.
        if self._is_ready and not self._temporary:
            deadline = time.monotonic() + _DRAIN_S
            for process in alive:
                process.terminate()
            for process in alive:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        for process in alive:
            processes.kill_group(process.pid)
        for process in alive:
            _end_group(process)

    def _log_tail(self) -> str:
        if self._log is None:
            return "; its own message is above"
        lines = self.home.log_file.read_text(errors="replace").splitlines()
        reasons = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return f": {(reasons or lines or ['no message'])[-1]} (see {self.home.log_file})"


def _end_group(process: subprocess.Popen[bytes]) -> None:
    processes.kill_group(process.pid)
    process.wait()
    processes.reap_group(process.pid)


def _url_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
