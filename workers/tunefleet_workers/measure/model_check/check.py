"""The check of a built model: kernel by kernel, as a whole, and then against the clock."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import onnx
import tvm
from pydantic import TypeAdapter

from tunefleet.core import model_files, tensors
from tunefleet.core.model_plan import Landmark
from tunefleet.core.profiles import Profile
from tunefleet.core.tensors import Array
from tunefleet.formats import onnx_files
from tunefleet.models.preparation import declare_shapes, prepared
from tunefleet.models.reference import Reference
from tunefleet.models.rounded_products import with_rounded_operands
from tunefleet.models.single_nodes import CannotStep
from tunefleet.service.children.serve import time_limit
from tunefleet_workers.measure.messages import ModelCheck, ModelReply
from tunefleet_workers.measure.model_check import timing
from tunefleet_workers.measure.model_check.by_kernel import KernelCheck
from tunefleet_workers.measure.model_check.loss import Loss
from tunefleet_workers.measure.model_check.peer import Peer, in_onnxruntime
from tunefleet_workers.measure.model_check.profiling import take_profile
from tunefleet_workers.measure.model_check.venues import (
    Feed,
    LocalModel,
    OpenModel,
    stock_runner,
    stock_runner_on,
)
from tunefleet_workers.measure.model_check.whole import WholeCheck
from tunefleet_workers.measure.runner import places
from tunefleet_workers.measure.runner.board import link
from tunefleet_workers.measure.runner.board.sessions import BoardModel
from tunefleet_workers.measure.runner.gpu.cuda_runtime import runtime

_TIMINGS_TO_A_PROFILE = 3
_WHOLLY_WRONG = 1e6


class _Wrong(Exception):
    def __init__(self, message: str, kernels: tuple[str, ...] = (), excess: float = 0) -> None:
        self.reply = ModelReply(message, suspects=kernels, excess=excess)


def check_model(request: ModelCheck) -> ModelReply:
    files, label = request.files, "the model"
    model = prepared(onnx_files.read_model(files.model, files.external, label))
    samples = samples_of(request.inputs, [argument.name for argument in request.arguments])
    declare_shapes(model, {name: _common_shape([s[name] for s in samples]) for name in samples[0]})
    with Peer("onnxruntime", partial(in_onnxruntime, model, files.model.parent), samples) as peer:
        try:
            return _Check(request, model, samples, peer).run()
        except _Wrong as wrong:
            return wrong.reply


def samples_of(inputs: bytes, names: list[str]) -> list[Feed]:
    arrays = list(tensors.read_samples(inputs, "inputs").values())
    starts = range(0, len(arrays), len(names)) if names else [0]
    return [dict(zip(names, arrays[start:], strict=False)) for start in starts]


def _common_shape(arrays: list[Array]) -> list[int | None]:
    axes = zip(*(array.shape for array in arrays), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]


class _Check:
    def __init__(
        self, request: ModelCheck, model: onnx.ModelProto, samples: list[Feed], peer: Peer
    ) -> None:
        self._request, self._samples, self._peer = request, samples, peer
        self._folder = folder = request.files.model.parent
        self._reference = Reference(with_rounded_operands(model, request.rounded), folder)
        cause = "int8" if any(request.rounded.values()) else "bfloat16"
        has_loss = request.rounded or request.limit
        self._loss = Loss(Reference(model, folder), cause) if has_loss else None
        self._whole = WholeCheck(self._reference, request.rtol, request.atol)
        self._optimised = cache(peer.outputs)
        self._expected: dict[int, Any] = {}
        self._draws: dict[int, Feed] = {}
        self._notes: list[str] = []

    def run(self) -> ModelReply:
        session, stock, board = None, self._folder / model_files.STOCK_LIBRARY, link.current
        device = runtime().device if self._request.on_gpu else tvm.cpu()
        # Loading copies every weight, on a core that the session's check mostly leaves idle.
        with ThreadPoolExecutor(1) as beside:
            is_local = stock.exists() and board is None
            loading = beside.submit(tvm.runtime.load_module, str(stock)) if is_local else None
            if (self._folder / model_files.SESSION_LIBRARY).exists():
                session = self._checked_session()
        held_out_error = self._error_within_the_limit()
        timings = self._time(session) if session else None
        places.start_threads()
        profile = self._profile(session)
        if loading is not None:
            timings = self._check_stock_library(stock_runner(loading.result(), device), timings)
        elif board is not None and stock.exists():
            timings = self._check_stock_library(stock_runner_on(board, stock), timings)
        assert timings is not None
        error, notes = self._whole.relative_error, [*self._notes, *(self._whole.note or ())[1:]]
        if loss := self._loss:
            # With a limit, the user has said how much is too much.
            error, notes = loss.relative_error, [] if self._request.limit else loss.notes
        found = ModelReply(None, error, *timings, notes=tuple(notes), profile=profile)
        return replace(found, held_out_error=held_out_error)

    def _error_within_the_limit(self) -> float | None:
        """On the samples that the choice did not use. The others must be within it too."""
        if not ((limit := self._request.limit) and self._loss):
            return None
        norms = self._loss.norms
        error, output = max(norms[number] for number in (*limit.seen, *limit.held_out))
        if error > limit.max_error:
            raise _Wrong(
                f"its output '{output}' has an error of {error:.2g}, and 'max_error' is "
                f"{limit.max_error:g}",
                excess=min(error / limit.max_error, _WHOLLY_WRONG),
            )
        return max(norms[number][0] for number in limit.held_out)

    def _profile(self, session: OpenModel | None) -> Profile | None:
        """A library that an older worker built has no listing."""
        hardware, budget_s = self._request.hardware, self._request.timing_s / _TIMINGS_TO_A_PROFILE
        if not (session and hardware and (self._folder / model_files.LISTING).exists()):
            return None
        if hardware.is_emulated:
            return None
        return take_profile(session, self._folder, self._samples[0], hardware, budget_s)

    def _checked_session(self) -> OpenModel:
        hardware, is_random = self._request.hardware, bool(self._reference.drawn)
        session = (
            BoardModel(link.current, self._folder, hardware.cores if hardware else 0)
            if link.current
            else LocalModel(self._folder)
        )
        try:
            self._check_kernels(session)
        except CannotStep as error:
            cause = f"onnxruntime cannot run one of its nodes alone ({error})"
            if is_random:
                raise _Wrong(f"it draws random numbers, and {cause}") from None
            if self._loss:
                raise _Wrong(f"it cannot be checked in {self._loss.cause}, since {cause}") from None
            self._notes.append(f"the model was checked only as a whole, since {cause}")
        self._check_whole(lambda feed: self._rewound(session).run(feed))
        return session

    def _rewound(self, session: OpenModel) -> OpenModel:
        """A new one draws the same numbers, however many an earlier run's sizes called for."""
        if self._reference.drawn:
            session.reopen()
        return session

    def _check_kernels(self, session: OpenModel) -> None:
        listed = (self._folder / model_files.LANDMARKS).read_bytes()
        landmarks = TypeAdapter(list[Landmark]).validate_json(listed)
        check = KernelCheck(self._reference, landmarks, self._request.rtol, self._request.atol)
        for number, feed in enumerate(self._samples):
            self._expected[number] = check.run(self._rewound(session), feed)
            self._draws[number] = check.draws
            if wrong := check.mismatches:
                kernels = (kernel for mismatch in wrong for kernel in mismatch.kernels)
                raise _Wrong(wrong[0].message, tuple(dict.fromkeys(kernels)))

    def _check_whole(self, run: Callable[[Feed], Any], count: int | None = None) -> None:
        """A later run finds an earlier one's values in whatever a kernel forgot to write."""
        for turn in range(count or max(2, len(self._samples))):
            number = turn % len(self._samples)
            feed, optimised = self._samples[number], partial(self._optimised, number)
            with time_limit(self._request.limit_s):
                results = run(feed)
            known = feed | self._draws.get(number, {})
            if mismatch := self._whole.mismatch(
                results, self._expected_of(number), known, optimised
            ):
                raise _Wrong(mismatch)
            if self._loss:
                self._loss.add(number, results, known)

    def _expected_of(self, number: int) -> Any:
        if number not in self._expected:
            self._reference.start_sample()
            with suppress(CannotStep):
                outputs, feed = self._reference.outputs, self._samples[number]
                self._expected[number] = self._reference.evaluate(outputs, feed)
        return self._expected.get(number) or self._optimised(number)

    def _check_stock_library(
        self, bound: Callable[[Feed], Callable[[], Any]], timings: timing.Timings | None
    ) -> timing.Timings:
        """Where there is a session, this has the same kernels and weights, so one run will do."""

        def outputs(feed: Feed) -> list[Any]:
            found = bound(feed)()
            return [found] if len(self._reference.outputs) == 1 else [*found]

        self._check_whole(outputs, 1 if timings else None)
        if self._request.on_gpu:
            run = partial(runtime().time, bound(self._samples[0]))
            return timing.time_alone(run, self._request.timing_s)
        return timings or self._race(bound(self._samples[0]))

    def _time(self, session: OpenModel) -> timing.Timings:
        if not isinstance(session, BoardModel):
            return self._race(partial(session.run, self._samples[0]))
        with session.timer(self._samples[0]) as run:
            return timing.time_alone(run, self._request.timing_s)

    def _race(self, run: Callable[[], object]) -> timing.Timings:
        self._optimised(0)
        return timing.time_both(partial(timing.turn, run), self._peer.turn, self._request.timing_s)
