"""A service's handle on one supervised child."""

import json
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, cast

import psutil

from tunefleet.errors import BoardAway, PluginFailed, TunefleetError, Unreachable
from tunefleet.host import disks, memory
from tunefleet.protocol import steps
from tunefleet.protocol.children import ChildOptions, Fault, Request, Result, Step
from tunefleet.protocol.plugin_files import PluginSet

_WATCH_INTERVAL_S = 0.1
_KILL_GRACE_S = 5.0
_FORK_TIMEOUT_S = 120.0
_ALLOWED_GROWTH_BYTES = 400 << 20
_PLUGINS_LIMIT_S = 120.0
_WATCHED_SHARE = 0.9

log = logging.getLogger(__name__)


class Aborted(Exception):
    """`Child.abort` was called. No step is to blame."""


class ScratchFull(Unreachable):
    """The children have no room for their temporary files. No step is to blame."""

    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"the disk of the temporary folder {folder} is full (No space left on device); "
            "free some space there, or set another TMPDIR"
        )
        self.folder = folder


def describe_ending(status: int) -> str:
    if status < 0:
        return f"crashed with {signal.Signals(-status).name} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Child:
    """Runs steps in a process that is started on demand, and replaced after any fault."""

    def __init__(
        self, nursery: str, options: ChildOptions, plugins_nursery: str | None = None
    ) -> None:
        """`plugins_nursery` is for where the first has too little of TVM to run plugins."""
        self._nursery = nursery
        self._plugins_nursery = plugins_nursery or nursery
        self._plugins: PluginSet = ()
        self._options = options
        self._process: _Process | None = None
        self._setup: tuple[Step[Any, Any], object, float] | None = None
        self._is_set_up = False
        self._first: tuple[Step[Any, Any], object, float] | None = None
        self._aborted = False
        self._room = memory.room_for_children()
        self.extra_memory_bytes = 0
        """Added to the memory limit. Only new processes get all of it."""
        self.last_step_s = 0.0
        """How long the last step ran, without its wait for a turn."""

    def run(self, step: Step[Request, Result], request: Request, limit_s: float) -> Result:
        """Raises `Fault`, or the `TunefleetError` that the step raised."""
        try:
            process = self._ready()
            result, self.last_step_s = process.call(step, request, limit_s)
        except BaseException as error:
            self.close()
            if self._aborted:
                raise Aborted from error
            raise
        if process.has_grown():
            self.close()
        return cast(Result, result)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def use_plugins(self, plugins: PluginSet) -> None:
        """They run first in every process from now on. No process ever has two sets."""
        if plugins != self._plugins:
            self.close()
            self._plugins = plugins

    def begin_with(self, step: Step[Request, None], request: Request, limit_s: float) -> None:
        """Run this step before all others in every process. It reaches the child's device."""
        self._first = step, request, limit_s

    def set_up_with(self, step: Step[Request, None], request: Request, limit_s: float) -> None:
        """Run this step before the next one, and first in every process from now on."""
        self._setup, self._is_set_up = (step, request, limit_s), False

    def forget_setup(self) -> None:
        self.close()
        self._setup = None

    @contextmanager
    def with_room(self, extra_bytes: int) -> Iterator[None]:
        """For large steps: they get a process of their own, with this much more memory."""
        self.close()
        self.extra_memory_bytes += extra_bytes
        try:
            yield
        finally:
            self.extra_memory_bytes -= extra_bytes
            self.close()

    def abort(self) -> None:
        """From any thread: end the running step, and refuse others until `resume`."""
        self._aborted = True
        if process := self._process:
            process.kill()

    def resume(self) -> None:
        if self._aborted:
            self.close()
        self._aborted = False

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _within_the_container(self) -> ChildOptions:
        wanted = self._options.memory_bytes + self.extra_memory_bytes
        if self._room is not None:
            # A large step comes when its fellows have nothing to do.
            share = self._room // (1 if self.extra_memory_bytes else self._options.one_of)
            if share < 2 * wanted:
                watched = min(wanted, int(share * _WATCHED_SHARE))
                return replace(self._options, memory_bytes=watched, hard_bytes=share)
        return replace(self._options, memory_bytes=wanted)

    def _ready(self) -> "_Process":
        if self._process and self._process.has_ended():
            self.close()
        self._is_set_up &= self._process is not None
        options = self._within_the_container()
        is_new = self._process is None
        nursery = self._plugins_nursery if self._plugins else self._nursery
        process = self._process = self._process or _Process(nursery, options)
        if self._aborted:
            raise Aborted
        process.options = options
        if is_new and self._first:
            try:
                process.call(*self._first)
            except Fault as fault:
                raise BoardAway(f"the device could not be reached: {fault}") from fault
        if is_new and self._plugins:
            try:
                process.call(steps.INSTALL_PLUGINS, self._plugins, _PLUGINS_LIMIT_S)
            except Fault as fault:
                names = ", ".join(plugin.name for plugin in self._plugins)
                raise PluginFailed(f"running the plugins ({names}) failed: it {fault}") from fault
        if self._setup and not self._is_set_up:
            try:
                process.call(*self._setup)
            except Fault as fault:
                # The step that was asked for is not to blame.
                raise TunefleetError(f"a child could not be set up: {fault}") from fault
            self._is_set_up = True
            process.settle()
        return process


class _Process:
    def __init__(self, nursery: str, options: ChildOptions) -> None:
        self.options = options
        self._is_pausable = options.patience_s is not None
        self._settled_size: int | None = None
        self._control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours, theirs = socket.socketpair()
        self._pipe = Connection(ours.detach())
        try:
            with theirs:
                self._control.settimeout(_FORK_TIMEOUT_S)
                self._control.connect(f"\0{nursery}")
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            if not (answer := self._control.recv(1 << 16)):
                raise OSError("their parent process ended")
            pid, failure, scratch = json.loads(answer)
            self._scratch = Path(scratch)
            if failure is not None:
                self._require_room()
                raise OSError(failure)
            self.pid = int(pid)
            self._watched = psutil.Process(self.pid)
            self._initial_size = self._size()
            self._pipe.send(options)
        except (OSError, psutil.Error, ScratchFull) as error:
            self._pipe.close()
            self._control.close()
            if isinstance(error, ScratchFull):
                raise
            raise Unreachable(f"no child process could be started ({error})") from error

    def call(self, step: Step[Any, Any], request: object, limit_s: float) -> tuple[object, float]:
        try:
            return self._call(step, request, limit_s)
        except Fault:
            # Its own files go with it, so a step that has filled the disk is still to blame.
            self._end()
            self._require_room()
            raise

    def _require_room(self) -> None:
        if disks.is_full(self._scratch):
            raise ScratchFull(self._scratch)

    def _call(self, step: Step[Any, Any], request: object, limit_s: float) -> tuple[object, float]:
        asked = time.monotonic()
        try:
            self._pipe.send((step, request, limit_s))
            self._pipe.recv()
            started = time.monotonic()
            self._watch(limit_s)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise self._explain_death() from None
        if isinstance(reply, Fault | TunefleetError):
            raise reply
        ran_s = time.monotonic() - started
        log.debug("%s waited %.3f s and ran %.3f s", step.function, started - asked, ran_s)
        return reply, ran_s

    def has_ended(self) -> bool:
        """An idle child has nothing to say, so a readable pipe is a closed one."""
        return self._pipe.poll()

    def settle(self) -> None:
        """Its size after the next step is the new measure of growth."""
        self._settled_size = None

    def has_grown(self) -> bool:
        size = self._size()
        if self._settled_size is None:
            self._settled_size = size
        return size > self._settled_size + max(_ALLOWED_GROWTH_BYTES, self._settled_size)

    def kill(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._end()
        self._pipe.close()
        self._control.close()

    def _watch(self, limit_s: float) -> None:
        # The child's own alarm ends it on time. This deadline is for code that blocks the alarm,
        # and for a child that is paused for timings, which has no alarm.
        looked = time.monotonic()
        deadline = looked + limit_s + (0 if self._is_pausable else _KILL_GRACE_S)
        while not self._pipe.poll(_WATCH_INTERVAL_S):
            before, looked = looked, time.monotonic()
            if self._is_paused():
                deadline += looked - before
            if self._size() - self._initial_size > (limit := self.options.memory_bytes):
                raise Fault("memory", f"used more than its {limit >> 20} MiB of memory")
            if looked > deadline:
                raise Fault("timeout", "timed out")

    def _is_paused(self) -> bool:
        with suppress(psutil.Error):
            return self._is_pausable and self._watched.status() == psutil.STATUS_STOPPED
        return False

    def _size(self) -> int:
        try:
            return int(self._watched.memory_info().rss)
        except psutil.Error:
            return 0

    def _end(self) -> bytes:
        """Kill the process, wait until it is gone, and return the zygote's report on it."""
        self.kill()
        with suppress(OSError):
            return self._control.recv(1 << 16)
        return b""

    def _explain_death(self) -> Exception:
        report = self._end()
        if not report:
            return Unreachable("the children's parent process ended")
        status, output = json.loads(report)
        if status == -signal.SIGALRM:
            return Fault("timeout", "timed out")
        cause = describe_ending(status)
        return Fault("crash", f"{cause}: {output}" if output else cause)
