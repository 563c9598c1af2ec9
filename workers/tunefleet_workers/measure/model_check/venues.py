"""Where a model's two libraries run during their check: in this process, or on its board."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import tvm
from tvm.runtime.vm import VirtualMachine

from tunefleet.core.tensors import Array
from tunefleet_runtime import Session, observing
from tunefleet_runtime.observing import AtLandmark, Timed
from tunefleet_workers.measure.runner.board.link import Link

Feed = dict[str, Array]


class OpenModel(Protocol):
    def reopen(self) -> None: ...

    def run(self, feed: Feed) -> list[Any]: ...

    def run_observed(self, feed: Feed, at_landmark: AtLandmark) -> list[Any]: ...

    def run_timed(self, feed: Feed, steps: Sequence[int]) -> Timed: ...


class LocalModel:
    def __init__(self, folder: Path) -> None:
        self._open = partial(Session, folder, threads=len(os.sched_getaffinity(0)))
        self.reopen()

    def reopen(self) -> None:
        self._session = self._open()

    def run(self, feed: Feed) -> list[Any]:
        return self._session.run(None, feed)

    def run_observed(self, feed: Feed, at_landmark: AtLandmark) -> list[Any]:
        return observing.run_observed(self._session, feed, at_landmark)

    def run_timed(self, feed: Feed, steps: Sequence[int]) -> Timed:
        return observing.run_timed(self._session, feed, steps)


def stock_runner(library: Any, device: Any) -> Callable[[Feed], Callable[[], Any]]:
    """Given inputs, it gives a function that runs `model.so` on them."""
    main = VirtualMachine(library, device)["main"]
    return lambda feed: partial(main, *(tvm.runtime.tensor(x, device) for x in feed.values()))


def stock_runner_on(board: Link, path: Path) -> Callable[[Feed], Callable[[], Any]]:
    """RPC carries no tuple, so the outputs stay in the machine and are asked for one by one."""
    machine = VirtualMachine(board.load(path), board.device)

    def run(feed: Feed) -> Any:
        machine.set_input("main", *(tvm.runtime.tensor(x, board.device) for x in feed.values()))
        machine.invoke_stateful("main")
        return machine.get_outputs("main")

    return lambda feed: partial(run, feed)
