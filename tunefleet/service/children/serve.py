"""The inside of a child: it runs the steps that its service sends, one at a time."""

import importlib
import os
import pickle
import resource
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from tunefleet.errors import TunefleetError
from tunefleet.protocol.children import STARTED, ChildOptions, Fault, Step
from tunefleet.service.children.core_lock import CoreLock
from tunefleet.service.children.warden import submit_to_warden

_LINGER_S = 0.02
_LONGEST_TURN_S = 2.0
_THREAD_STACK_BYTES = 16 << 20
_MAX_ERROR_CHARACTERS = 4000
_FITS_IN_A_PIPE_BYTES = 64 << 10

_wrapper: Callable[[Any, Any], Any] | None = None


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """SIGALRM's default action ends the process, even while native code has the interpreter."""
    outer, _ = signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)


def serve(connection: Connection) -> None:
    options: ChildOptions = connection.recv()
    cores = options.cores or tuple(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores)
    if options.patience_s is not None:
        wardens_lock = CoreLock(options.lock_dir)
        submit_to_warden(wardens_lock, _move_off_devices(wardens_lock, cores), options.patience_s)
    if not options.maps_devices:
        stacks = 2 * len(cores) * _THREAD_STACK_BYTES
        _limit_data((options.hard_bytes or 2 * options.memory_bytes) + stacks)
    _die_quietly_and_first()
    lock = CoreLock(options.lock_dir) if options.turn else None
    turn_began = 0.0
    while True:
        step, request, limit_s = connection.recv()
        if lock and options.turn and step.takes_turn and not lock.held:
            if options.turn == "shared":
                lock.acquire(_move_off_devices(lock, cores), "shared")
            else:
                lock.acquire(cores, "exclusive")
            turn_began = time.monotonic()
        connection.send(STARTED)
        # An alarm would count the pauses, so there the service alone keeps the time.
        with time_limit(limit_s) if options.patience_s is None else nullcontext():
            reply = _run(step, request)
        message = pickle.dumps(reply)
        # A long reply waits for its reader, and a frozen service must not keep the cores.
        if lock and (options.turn == "shared" or len(message) > _FITS_IN_A_PIPE_BYTES):
            lock.release()
        connection.send_bytes(message)
        if lock and lock.held:
            _end_turn_unless_more_follows(lock, connection, turn_began)


def wrap_steps(wrapper: Callable[[Any, Any], Any]) -> None:
    """From now on, it is given each step's function and request, and calls the one on the other."""
    global _wrapper
    _wrapper = wrapper


def describe_error(error: BaseException) -> str:
    kind = f"{type(error).__name__}: "
    text = (kind + str(error).removeprefix(kind)).strip().replace("\0", "")
    if len(text) <= _MAX_ERROR_CHARACTERS:
        return text
    half = _MAX_ERROR_CHARACTERS // 2
    return f"{text[:half]}\n...\n{text[-half:]}"


def _move_off_devices(lock: CoreLock, cores: Sequence[int]) -> Sequence[int]:
    """If there are other cores. Returns those that it now runs on."""
    working_cores = lock.spare_cores(cores) or cores
    os.sched_setaffinity(0, working_cores)
    return working_cores


def _end_turn_unless_more_follows(lock: CoreLock, connection: Connection, began: float) -> None:
    """Between two timings a build would slip in, and the device would wait for all of it."""
    if time.monotonic() - began > _LONGEST_TURN_S:
        lock.release()
        time.sleep(_LINGER_S)
    elif not connection.poll(_LINGER_S):
        lock.release()


def _run(step: Step[Any, Any], request: object) -> object:
    try:
        function = getattr(importlib.import_module(step.module), step.function)
        return _wrapper(function, request) if _wrapper else function(request)
    except (TunefleetError, Fault) as error:
        return error
    except MemoryError as error:
        return Fault("memory", f"ran out of memory ({describe_error(error)})")
    except BaseException as error:
        return Fault("error", describe_error(error))


def _limit_data(memory_bytes: int) -> None:
    """The service watches the resident size; this stops what grows faster than it looks."""
    ceiling = psutil.Process().memory_info().data + memory_bytes
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))


def _die_quietly_and_first() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
