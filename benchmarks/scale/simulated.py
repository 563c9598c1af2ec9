"""SIMULATED services: python -m benchmarks.scale.simulated build|measure|scheduler ...

The Celery tasks, leases and writes are the product's own. Only the children are replaced, by ones
that sleep and make their results up. Their class is named `simulated`.
"""

import hashlib
import itertools
import json
import math
import pickle
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from tunefleet.core.hardware import Hardware
from tunefleet.core.keys import content_key
from tunefleet.core.libraries import Library
from tunefleet.formats import fast_json
from tunefleet.protocol import queues, steps
from tunefleet.protocol.children import ChildOptions, Request, Result, Step
from tunefleet.protocol.steps import BuildRequest
from tunefleet.search.messages import Proposal, SearchRequest
from tunefleet.service.children.handle import Child
from tunefleet.service.launch import Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_db.queries import fleet
from tunefleet_scheduler.control import proposer
from tunefleet_scheduler.control.loop import Scheduler
from tunefleet_scheduler.control.orders import Order
from tunefleet_workers import consumer
from tunefleet_workers.build.builder import Builder
from tunefleet_workers.build.toolchains import Toolchains
from tunefleet_workers.measure import messages
from tunefleet_workers.measure.measurer import Measurer

CLASS = "simulated"
HARDWARE = Hardware(
    model=CLASS,
    architecture="x86_64",
    target={"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell", "num-cores": 8},
    cores=8,
    vector_bits=256,
    vector_registers=16,
    l1_bytes=32 << 10,
    l2_bytes=512 << 10,
)

_CODE_BYTES, _BINARY_BYTES = 8 << 10, 24 << 10
"""Like a real library, much of which is padding."""
_ANCHOR_S = 0.001
_SAMPLES = 5
_IMPROVES_IN_S = 20


class Sleeper(Child):
    def __init__(self, step_s: float, epoch: float, options: ChildOptions) -> None:
        super().__init__("", options)
        self.last_step_s, self._epoch = step_s, epoch
        self._has_anchor = False

    def set_up_with(self, step: Step[Request, None], request: Request, limit_s: float) -> None:
        self._has_anchor = isinstance(request, messages.Setup) and request.anchor is not None

    def run(self, step: Step[Request, Result], request: Request, limit_s: float) -> Result:
        if step in (steps.WORK, messages.MEASURE_ROOFLINE):
            return cast(Result, None)
        if self.last_step_s:
            time.sleep(self.last_step_s)
        return cast(Result, self._made_up(request))

    def _made_up(self, request: object) -> object:
        match request:
            case BuildRequest():
                code = hashlib.shake_128(fast_json.dumps(request.trace).encode()).digest(
                    _CODE_BYTES
                )
                return Library(code.ljust(_BINARY_BYTES, b"\0"))
            case messages.ReferenceRequest():
                return b"simulated"
            case messages.TrialRequest():
                # Times fall with the clock, so that no task converges and stops.
                ratio = math.exp((self._epoch - time.time()) / _IMPROVES_IN_S)
                ratio *= random.Random(request.binary.content[:8]).uniform(1, 3)
                verdict = messages.Verdict(0, 0, "simulated")
                anchor_s = [_ANCHOR_S] * _SAMPLES if self._has_anchor else []
                return messages.TrialReply(verdict, [ratio * _ANCHOR_S] * _SAMPLES, anchor_s)
        raise NotImplementedError(f"{type(request).__name__} is not simulated")


def register_device(database: Database, number: int) -> int:
    with database.write() as session:
        return fleet.register_device(session, CLASS, HARDWARE, CLASS, f"sleeper:{number}", []).id


def _build(settings: Settings, step_s: float, epoch: float, slots: int, children: int) -> None:
    launch, linkers = Launch(), {HARDWARE.architecture: CLASS}
    worker = consumer.new_worker(launch, "build", list(map(queues.build_queue, linkers)), slots)
    sleeper = partial(Sleeper, step_s, epoch)
    builder = partial(Builder, settings, sleeper, worker.id, children, Toolchains(linkers))
    consumer.consume(settings, launch, worker, f"build.{CLASS}", builder)


def _measure(settings: Settings, step_s: float, epoch: float, device_id: int) -> None:
    launch = Launch()
    worker = consumer.new_worker(launch, "measure", [queues.measure_queue(CLASS)], 1, device_id)
    measurer = partial(
        Measurer, settings, partial(Sleeper, step_s, epoch), worker.id, device_id, ()
    )
    consumer.consume(settings, launch, worker, f"measure.{CLASS}", measurer)


class _Copier(Child):
    """In place of a search, it numbers copies of one real proposal."""

    _numbers = itertools.count()

    def __init__(self, proposal: Proposal, trial_s: float) -> None:
        super().__init__("", ChildOptions(0, Path()))
        self._proposal, self._trial_s = proposal, trial_s

    def copies(self, count: int) -> list[Proposal]:
        steps = self._proposal.trace[0]
        return [
            replace(self._proposal, trace=[steps, [[0, number]]], key=content_key(number))
            for number in itertools.islice(self._numbers, count)
        ]

    def run(self, step: Step[Request, Result], request: Request, limit_s: float) -> Result:
        assert isinstance(request, SearchRequest)
        pickle.dumps(request)
        time.sleep(request.count * self._trial_s)
        return cast(Result, self.copies(request.count))


def _scheduler(settings: Settings, example: str, search_s: float | None = None) -> None:
    """With `search_s` a trial, each search first reads all that a real one would."""
    copier = _Copier(pickle.loads(Path(example).read_bytes()), search_s or 0)

    def find(database: Database, children: Sequence[Child], order: Order) -> proposer.Found:
        if search_s is None:
            return proposer.Found(copier.copies(order.count))
        return proposer.find(database, [copier] * len(children), order)

    Scheduler(settings, "", None, find).run()


if __name__ == "__main__":
    roles: dict[str, Callable[..., Any]] = {
        "build": _build,
        "measure": _measure,
        "scheduler": _scheduler,
    }
    name, options = sys.argv.pop(1), json.loads(sys.argv.pop(1))
    run_service(Service[name.upper()], lambda settings, _: roles[name](settings, **options))
