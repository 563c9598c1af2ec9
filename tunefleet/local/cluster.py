"""Runs every service as a process on this host, and restarts those that die."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import IO, Self

import httpx
from pydantic import SecretStr

from tunefleet.errors import BadInput, TunefleetError, Unreachable
from tunefleet.host import processes
from tunefleet.host.cores import format_cores
from tunefleet.host.gpus import HostGpu
from tunefleet.local.devices import Device
from tunefleet.local.home import Home, Running
from tunefleet.service.children.nursery import Nursery
from tunefleet.service.launch import BUILDING, MEASURING, PARSING, SEARCHING, Launch, Service
from tunefleet.service.listening import listen
from tunefleet.service.settings import FLOWER_PORT, Settings

_START_LIMIT_S = 180
_RESTART_PAUSE_S = 1.0
_MAX_QUICK_DEATHS = 5
_QUICK_DEATH_S = 10.0
_DRAIN_S = 3.0
_OUTAGE_POLL_S = 0.25


@dataclass
class _Member:
    service: Service
    launch: Launch
    pid: int | None = None
    status: int | None = None
    started: float = 0.0
    quick_deaths: int = 0

    def has_ended(self) -> bool:
        if self.pid is not None and self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def kill(self) -> None:
        if self.pid is not None and not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
        if self.pid is not None:
            processes.kill_group(self.pid)

    def reap(self) -> None:
        """Its pool processes too, which this process has adopted."""
        if self.pid is not None:
            processes.reap_group(self.pid)
        self.pid = self.status = None


class LocalCluster:
    """Use it from the main thread, which the services die with.

    A temporary cluster is `tune`'s. It leaves earlier jobs alone, logs to a file, has no Flower,
    and stops without draining.
    """

    def __init__(
        self,
        settings: Settings,
        devices: Sequence[Device],
        build_workers: int = 1,
        temporary: bool = False,
    ) -> None:
        if sys.platform != "linux":
            raise BadInput(
                "the services run only on Linux; use `docker compose up`, and give --server"
            )
        self.home = Home(settings)
        self._settings = settings
        self.devices = devices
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
        with _signals_held():
            self._cleanup.close()

    def wait_until_ready(self) -> None:
        """`up` waits for as long as the database takes no writes. A temporary cluster raises."""
        deadline, said = time.monotonic() + _START_LIMIT_S, None
        while (answer := self._readiness()) is None or not answer.is_success:
            self.check()
            if answer is not None and answer.status_code == Unreachable.http_status:
                cause, deadline = answer.json()["detail"], time.monotonic() + _START_LIMIT_S
                if self._temporary:
                    raise Unreachable(f"the cluster in {self.home.path} cannot start: {cause}")
                if cause != said:
                    self._notify(f"Waiting: {(said := cause)}")
                time.sleep(_OUTAGE_POLL_S)
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"the cluster did not start in {_START_LIMIT_S} s{self._log_tail()}"
                )
            time.sleep(0.01)
        self._is_ready = True

    def check(self) -> None:
        """Restart what has died. Raises for a service that cannot start, or keeps dying."""
        for member in self._members:
            if not member.has_ended():
                continue
            lived_s = time.monotonic() - member.started
            if lived_s < _RESTART_PAUSE_S and self._is_ready:
                continue
            status = member.status or 0
            member.kill()
            member.reap()
            # One that cannot start during an outage is not to blame.
            is_own_fault = lived_s < _QUICK_DEATH_S and status != Unreachable.exit_code
            member.quick_deaths = member.quick_deaths + 1 if is_own_fault else 0
            name = member.service.name.lower()
            if not self._is_ready or member.quick_deaths > _MAX_QUICK_DEATHS:
                kind = {2: BadInput, 3: Unreachable}.get(status, TunefleetError)
                raise kind(f"the {name} service stopped with status {status}{self._log_tail()}")
            self._notify(f"the {name} service stopped with status {status}; restarting it")
            self._spawn([[member]])

    def _notify(self, notice: str) -> None:
        # The log may be on a full disk, or a pipe that nobody reads any more.
        with suppress(OSError):
            os.write(self._log.fileno() if self._log else 2, f"{notice}\n".encode())

    def _readiness(self) -> httpx.Response | None:
        try:
            # Plain HTTP on this host needs no proxy, and no time spent loading certificates.
            url = f"{self.running.url}/readyz"
            return httpx.get(url, timeout=0.5, trust_env=False, verify=False)
        except httpx.HTTPError:
            return None

    def _start(self, cleanup: ExitStack) -> None:
        settings = self._settings
        listener = cleanup.enter_context(listen(settings.host, settings.port))
        flower = None if self._temporary else cleanup.enter_context(_listen_for_flower(settings))
        processes.adopt_orphans()
        # One nursery for all, so that TVM is imported once.
        preload = (*MEASURING, *PARSING, *SEARCHING, *BUILDING)
        nursery = cleanup.enter_context(Nursery(preload))
        cleanup.enter_context(self.home.working_folders())
        if self._temporary:
            self.home.log_file.unlink(missing_ok=True)
            self._log = cleanup.enter_context(self.home.log_file.open("ab"))
        token = self.home.admin_token()
        settings = settings.model_copy(update={"admin_token": SecretStr(token)})
        if flower is not None:
            settings.flower_port = flower.getsockname()[1]
        self._environment = settings.as_environment() | {"TMPDIR": str(self.home.path / "tmp")}

        def member(of: Service, **options: object) -> _Member:
            shared = {"supervisor_pid": os.getpid(), "nursery": nursery.address}
            shared["watched"] = flower is not None
            return _Member(of, Launch.model_validate(shared | options))

        on_gpus = [member(Service.MEASURE, gpu=d) for d in self.devices if isinstance(d, HostGpu)]
        workers = [member(Service.MEASURE, cores=d) for d in self.devices if isinstance(d, tuple)]
        # Beside `up`, another host may have the compiler.
        needs_cuda = self._temporary and bool(on_gpus)
        workers += on_gpus
        workers += [
            member(Service.BUILD, needs_cuda=needs_cuda) for _ in range(self._build_workers)
        ]
        # The database's clock stamps jobs, and SQLite's rounds to the millisecond.
        since = datetime.now(UTC) - timedelta(milliseconds=2) if self._temporary else None
        self._members = [
            member(
                Service.API,
                listener_fd=listener.fileno(),
                migrate=True,
                await_workers=len(workers),
                jobs_since=since,
            ),
            member(Service.SCHEDULER, jobs_since=since),
            *workers,
        ]
        if flower is not None:
            self._members.append(member(Service.FLOWER, listener_fd=flower.fileno()))
        cleanup.callback(self._stop)
        # Forked together they start sooner, but `ps` cannot tell them apart.
        self._spawn([self._members] if self._temporary else [[each] for each in self._members])
        self.running = Running(
            url=_url_of(listener),
            token=token,
            database_url=settings.database,
            broker_url=settings.broker,
            blob_store=settings.blob_store,
            flower_url=flower and _url_of(flower),
            temporary=self._temporary,
            cores=next((format_cores(d) for d in self.devices if isinstance(d, tuple)), None),
        )
        self.home.announce(self.running)
        cleanup.callback(self.home.withdraw)

    def _spawn(self, groups: Sequence[Sequence[_Member]]) -> None:
        """One launcher for each group."""
        with _signals_held():
            launchers = [self._launch(group) for group in groups]
            for group, launcher in zip(groups, launchers, strict=True):
                for member, pid in zip(group, launcher.communicate()[0].split(), strict=False):
                    member.pid, member.started = int(pid), time.monotonic()
        if any(launcher.returncode for launcher in launchers):
            raise TunefleetError(f"the services could not be started{self._log_tail()}")

    def _launch(self, group: Sequence[_Member]) -> subprocess.Popen[bytes]:
        arguments = [word for member in group for word in member.launch.arguments(member.service)]
        return subprocess.Popen(
            processes.python_module("tunefleet.local.launcher", *arguments),
            env=self._environment,
            pass_fds=[fd for member in group if (fd := member.launch.listener_fd) is not None],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # Ctrl-C then reaches only this process, which stops the rest in order.
            start_new_session=True,
        )

    def _stop(self) -> None:
        # Killing is safe at any moment, since the database is the truth. Draining only saves
        # the results of the batches in hand.
        if self._is_ready and not self._temporary:
            deadline = time.monotonic() + _DRAIN_S
            alive = [m for m in self._members if m.pid is not None and not m.has_ended()]
            for pid in filter(None, (member.pid for member in alive)):
                os.kill(pid, signal.SIGTERM)
            while time.monotonic() < deadline and not all(member.has_ended() for member in alive):
                time.sleep(0.02)
        for member in self._members:
            member.kill()
        for member in self._members:
            member.reap()

    def _log_tail(self) -> str:
        if self._log is None:
            return "; its own message is above"
        lines = self.home.log_file.read_text(errors="replace").splitlines()
        reasons = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return f": {(reasons or lines or ['no message'])[-1]} (see {self.home.log_file})"


@contextmanager
def _signals_held() -> Iterator[None]:
    """Put off Ctrl-C, which must not leave processes half started or half stopped."""
    held: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def _listen_for_flower(settings: Settings) -> socket.socket:
    """Unless a port was asked for, any will do: Flower must not keep a second cluster down."""
    if settings.flower_port is not None:
        return listen(settings.host, settings.flower_port, "--flower-port")
    try:
        return listen(settings.host, FLOWER_PORT if settings.port else 0)
    except BadInput:
        return listen(settings.host, 0)


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
