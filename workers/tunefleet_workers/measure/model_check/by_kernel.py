"""Checks each kernel of a session on onnxruntime's own intermediate values.

After a kernel has run, its result is compared with the reference's and then replaced by it. So
every error shows where it arises, and none is magnified by the layers after it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefleet.core.model_plan import KernelCall
from tunefleet.core.tensors import Array
from tunefleet.formats import mapped_files
from tunefleet.formats.onnx_files import describe
from tunefleet_runtime import Session
from tunefleet_runtime.observing import run_observed
from tunefleet_workers.measure.model_check.differences import unexplained
from tunefleet_workers.measure.model_check.reference import CannotStep, Reference, Values
from tunefleet_workers.measure.model_check.rounding import Rounding

_DRAWS = (0, 2, 4, 6, 1, 3, 5, 7, *range(8, 24))
"""Unrelated ones come first, since opposites tell nothing new of smooth functions."""
_NAMED_NODES = 6


@dataclass(frozen=True)
class Mismatch:
    message: str
    kernels: tuple[str, ...]
    """Those that ran since the last value that could be compared."""


class KernelCheck:
    def __init__(
        self, reference: Reference, calls: Sequence[KernelCall], rtol: float | None, atol: float
    ) -> None:
        self._reference, self._calls, self._rtol, self._atol = reference, calls, rtol, atol
        self._known: Values = {}
        self._unchecked: list[str] = []
        self._last_needed: dict[str, int] = {}
        self.mismatches: list[Mismatch] = []

    def run(self, session: Session, feed: dict[str, Array]) -> list[Any]:
        """Returns the reference's outputs. Raises `CannotStep`."""
        self._reference.start_sample()
        self._known, self._unchecked = dict(feed), []
        self._plan_forgetting(feed)
        results = run_observed(session, feed, self._after_call)
        expected = self._reference.evaluate(self._reference.outputs, self._known)
        for name, ours, exact in zip(self._reference.outputs, results, expected, strict=True):
            if isinstance(exact, np.ndarray):
                self._compare(name, np.asarray(ours), exact)
        return expected

    def _plan_forgetting(self, feed: Values) -> None:
        """Keeping every value could take more memory than the weights do."""
        known, outputs = set(feed), self._reference.outputs
        by_call = [[call.value] if call.value else [] for call in self._calls]
        for number, wanted in enumerate([*by_call, outputs]):
            steps = self._reference.steps_to(wanted, known)
            self._last_needed |= dict.fromkeys([*self._reference.read_by(steps), *wanted], number)
            known.update(wanted)
        self._last_needed |= dict.fromkeys(feed, len(self._calls))

    def _after_call(self, number: int, arguments: list[Array]) -> None:
        call, result = self._calls[number], arguments[-1]
        self._unchecked.append(call.kernel)
        if call.value is None or not self._reference.computes(call.value):
            return
        (exact,) = self._reference.evaluate([call.value], self._known)
        if isinstance(exact, np.ndarray) and exact.dtype == result.dtype:
            ours = _as_in_onnx(result, exact.shape, call)
            self._compare(call.value, ours, exact)
            if ours.shape == exact.shape:
                ours[...] = exact
            self._unchecked = []
        self._known[call.value] = exact
        self._known = {n: x for n, x in self._known.items() if self._last_needed[n] > number}
        mapped_files.drop_pages()

    def _compare(self, name: str, ours: Array, exact: Array) -> None:
        if detail := unexplained(ours, exact, self._disturbed(name), self._rtol, self._atol):
            nodes = self._reference.live_nodes(self._reference.steps_to([name], self._known))
            named = ", ".join(map(describe, nodes[-_NAMED_NODES:])) or f"output '{name}'"
            place = f"the {named}" if len(nodes) < 2 else f"what it computes for these: {named}"
            message = f"it first differs from onnxruntime in {place}; {detail}"
            self.mismatches.append(Mismatch(message, tuple(self._unchecked)))

    def _disturbed(self, name: str) -> Iterator[Array]:
        for draw in _DRAWS:
            with suppress(CannotStep):
                yield self._reference.evaluate([name], self._known, Rounding(draw, self._rtol))[0]


def _as_in_onnx(result: Array, shape: tuple[int, ...], call: KernelCall) -> Array:
    """A view of it. A kernel may see its result with axes joined, or with the channels last."""
    if result.size != np.prod(shape):
        return result
    if call.layout == "channels_last" and len(shape) == 4:
        return result.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)
    return result.reshape(shape)
