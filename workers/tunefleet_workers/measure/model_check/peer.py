"""onnxruntime at its best, in a process of its own.

Only one of the two sides then has its weights in any process, and its threads, which spin long
after a run, can be stopped while the other side is timed.
"""

import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import onnx
import onnxruntime

from tunefleet.core.tensors import Array
from tunefleet.host.processes import die_with
from tunefleet.models.onnx_sessions import options_for
from tunefleet_workers.measure.model_check import timing


class Peer:
    """Make it before this process has threads. It gets ready while the caller goes on."""

    def __init__(
        self, model: onnx.ModelProto, folder: Path, samples: list[dict[str, Array]]
    ) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = theirs, os.getpid(), model, folder, samples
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
            raise RuntimeError("onnxruntime crashed, or ran out of memory") from None
        if isinstance(reply, Exception):
            raise reply
        os.kill(pid, signal.SIGSTOP)
        return reply


def _serve(
    pipe: Connection,
    parent: int,
    model: onnx.ModelProto,
    folder: Path,
    samples: list[dict[str, Array]],
) -> None:
    die_with(parent)
    try:
        session = _session(model, folder)
        while True:
            if (sample := pipe.recv()) is None:
                pipe.send(timing.turn(lambda: session.run(None, samples[0])))
            else:
                pipe.send(session.run(None, samples[sample]))
    except Exception as error:
        pipe.send(RuntimeError(f"onnxruntime failed: {error}"))
        signal.pause()


def _session(model: onnx.ModelProto, folder: Path) -> onnxruntime.InferenceSession:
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
    return session
