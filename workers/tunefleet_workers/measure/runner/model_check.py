"""Checks a model's library against onnxruntime, and times the two in turns on the same cores."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import tvm
from tvm.runtime.vm import VirtualMachine

from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.core import dtypes, tensors
from tunefleet.core.conditions import Tolerance
from tunefleet.core.measurements import paired_ratio
from tunefleet.core.tensors import Array
from tunefleet.formats import onnx_files
from tunefleet.models.preparation import bind_inputs
from tunefleet.service.children.serve import time_limit
from tunefleet_workers.measure.messages import ModelCheck, ModelReply
from tunefleet_workers.measure.runner import contention, timing
from tunefleet_workers.measure.runner.gpu.cuda_runtime import runtime

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_BUDGET_S = 10.0
_RUNS_A_TURN = 5
_GPU_RUNS = 51
_TURN_S = 0.25
_IDLE_CHECK_S = 0.01
_IDLE_CHECKS = 50
_FATAL_ONLY = 4
_OPTIMISED = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
_UNOPTIMISED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
"""For the right values, since some of its rewrites change a model's results."""
_ATTEMPTS = 3
_ERRATIC_ABOVE = 3.0


class _Timings(NamedTuple):
    ours_s: float
    theirs_s: float
    is_disturbed: bool


def check_model(request: ModelCheck) -> ModelReply:
    cores = sorted(os.sched_getaffinity(0))
    start_thread_pool()
    samples = tensors.read_samples(request.inputs, "inputs").values()
    feed = {argument.name: x for argument, x in zip(request.arguments, samples, strict=True)}
    plain = _session(request, cores, _UNOPTIMISED)
    device = runtime().device if request.on_gpu else tvm.cpu()
    main = VirtualMachine(timing.load_library(request.library), device)["main"]
    arguments = [tvm.runtime.tensor(sample, device) for sample in samples]

    with time_limit(request.limit_s):
        # The second run finds the first one's values in whatever a kernel forgot to write.
        runs = [arrays_of(main(*arguments)) for _ in range(2)]
        expected = arrays_of(plain.run(None, feed))
    del plain
    if len(runs[0]) != len(expected):
        return ModelReply(f"it gives {len(runs[0])} outputs, and onnxruntime {len(expected)}")
    errors = [0.0]
    for outputs in runs:
        for number, pair in enumerate(zip(outputs, expected, strict=True)):
            error, mismatch = compare(*pair, request.rtol, request.atol)
            if mismatch:
                return ModelReply(f"its output {number} differs from onnxruntime's: {mismatch}")
            errors.append(error)
    if request.on_gpu:
        return ModelReply(None, max(errors), _time_on_gpu(lambda: main(*arguments)))
    session = _session(request, cores, _OPTIMISED)
    timings = time_both(lambda: main(*arguments), lambda: session.run(None, feed))
    return ModelReply(None, max(errors), *timings)


def compare(
    actual: Array, expected: Array, rtol: float | None, atol: float
) -> tuple[float, str | None]:
    """The largest difference over the largest value, and what is wrong if that is too much."""
    if actual.shape != expected.shape:
        return 0, f"its shape is {actual.shape}, and not {expected.shape}"
    form = dtypes.FLOATS.get(str(expected.dtype))
    finite = np.isfinite(expected) if form else np.zeros(expected.shape, bool)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=form is not None):
        return 0, "its integers, infinities or NaNs are not the same"
    if form is None or not finite.any():
        return 0, None
    if np.isnan(actual[finite]).any():
        return 0, (
            "it has a NaN where onnxruntime has a number; onnxruntime's maxima and minima drop "
            "some NaNs, so if the inputs cause NaNs, give --inputs that do not"
        )
    theirs = expected[finite].astype(np.float64)
    absolute = float(np.abs(actual[finite].astype(np.float64) - theirs).max())
    relative = absolute / (float(np.abs(theirs).max()) or 1)
    rtol = form.tolerance if rtol is None else rtol
    if Tolerance(rtol=rtol, atol=atol).accepts(relative, absolute):
        return relative, None
    return relative, (
        f"its relative error is {relative:.3g}, over the tolerance of {rtol:.3g}; if the model "
        "magnifies rounding, give --inputs that suit it, or a larger 'tolerance'"
    )


def _session(request: ModelCheck, cores: list[int], level: Any) -> onnxruntime.InferenceSession:
    """It knows the shapes, as our library does."""
    model = onnx_files.read_model(request.onnx, "the model")
    bind_inputs(model, {a.name: list(a.shape) for a in request.arguments}, {}, "the model")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads, options.log_severity_level = len(cores), _FATAL_ONLY
    if len(cores) > 1:
        # The calling thread has the first core. onnxruntime counts cores from 1.
        pinning = ";".join(str(core + 1) for core in cores[1:])
        options.add_session_config_entry("session.intra_op_thread_affinities", pinning)
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)


def arrays_of(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, np.ndarray | tvm.runtime.ShapeTuple | int):
        return [np.asarray(result)]
    return [array for part in result for array in arrays_of(part)]


def _time_on_gpu(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < (_GPU_RUNS if sum(times) < _BUDGET_S else _FEWEST_ROUNDS):
        times.append(runtime().time(run))
    return statistics.median(times)


def time_both(ours: Callable[[], object], theirs: Callable[[], object]) -> _Timings:
    """Again if other work had the cores. If it always had, the quickest attempt stands."""
    attempts: list[_Timings] = []
    while len(attempts) < _ATTEMPTS and all(each.is_disturbed for each in attempts):
        attempts.append(_race(ours, theirs))
    return min(attempts, key=lambda each: (each.is_disturbed, each.ours_s + each.theirs_s))


def _race(ours: Callable[[], object], theirs: Callable[[], object]) -> _Timings:
    """Our time is theirs times the median ratio of a round, so that drift cancels."""
    rounds: list[tuple[float, float]] = []
    deadline, others = time.monotonic() + _BUDGET_S, contention.Contention()
    while len(rounds) < (_MOST_ROUNDS if time.monotonic() < deadline else _FEWEST_ROUNDS):
        rounds.append((_turn(ours), _turn(theirs)))
    own_s, other_s = zip(*rounds, strict=True)
    theirs_s = statistics.median(other_s)
    is_erratic = any(statistics.median(s) > _ERRATIC_ABOVE * min(s) for s in (own_s, other_s))
    is_disturbed = is_erratic or others.share() > contention.BUSY_ABOVE
    return _Timings((paired_ratio(own_s, other_s) or 0) * theirs_s, theirs_s, is_disturbed)


def _turn(run: Callable[[], object]) -> float:
    _wait_until_idle()
    times: list[float] = []
    while len(times) <= _RUNS_A_TURN and (len(times) < 2 or sum(times) < _TURN_S):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    # The first run wakes the threads and fills the caches.
    return statistics.median(times[1:])


def _wait_until_idle() -> None:
    """Each side's threads spin for a while after a run, on the cores that the other needs."""
    for _ in range(_IDLE_CHECKS):
        used_s = time.process_time()
        time.sleep(_IDLE_CHECK_S)
        if time.process_time() - used_s < _IDLE_CHECK_S / 10:
            return
