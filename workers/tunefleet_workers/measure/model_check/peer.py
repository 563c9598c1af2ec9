"""A model in a process of its own, such as in onnxruntime at its best.

Only one of the two sides then has its weights in any process, and its threads, which spin long
after a run, can be stopped while the other side is timed.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import onnx
import onnxruntime

from tunefleet.core.tensors import Array
from tunefleet.host.processes import die_with
from tunefleet.models.onnx_sessions import options_for
from tunefleet_workers.measure.model_check import timing

Run = Callable[[dict[str, Array]], Any]


class Peer:
    """Make it before this process has threads. It gets ready while the caller goes on."""

    def __init__(self, name: str, load: Callable[[], Run], samples: list[dict[str, Array]]) -> None:
        self._name = name
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = theirs, os.getpid(), name, load, samples
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def outputs(self, sample: int) -> Any:
        return self._ask(sample)

    def turn(self) -> float:
        return float(self._ask(None))

    def _ask(self, sample: int | None) -> Any:
        pid = self._process.pid or 0
        os.kill(pid, signal.SIGCONT)
        try:
            self._pipe.send(sample)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"{self._name} crashed, or ran out of memory") from None
        if isinstance(reply, Exception):
            raise reply
        os.kill(pid, signal.SIGSTOP)
        return reply


def _serve(
    pipe: Connection,
    parent: int,
    name: str,
    load: Callable[[], Run],
    samples: list[dict[str, Array]],
) -> None:
    die_with(parent)
    try:
        run = load()
        while True:
            if (sample := pipe.recv()) is None:
                pipe.send(timing.turn(lambda: run(samples[0])))
            else:
                pipe.send(run(samples[sample]))
    except Exception as error:
        pipe.send(RuntimeError(f"{name} failed: {error}"))
        signal.pause()


def in_onnxruntime(model: onnx.ModelProto, folder: Path) -> Run:
    """With every optimisation, and knowing the shapes, as our library does."""
    cores = sorted(os.sched_getaffinity(0))
    options = options_for(folder, len(cores))
    if len(cores) > 1:
        # onnxruntime counts cores from 1.
        pinning = ";".join(str(core + 1) for core in cores[1:])
        options.add_session_config_entry("session.intra_op_thread_affinities", pinning)
    providers = ["CPUExecutionProvider"]
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    except Exception:
        # Its optimiser fails on some valid models, which it then runs only without that.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    os.sched_setaffinity(0, cores[:1])
    return partial(session.run, None)
