"""Checks each kernel of a session on onnxruntime's own intermediate values.

After a kernel has run, its result is compared with the reference's and then replaced by it. So
every error shows where it arises, and none is magnified by the layers after it.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefleet.core.model_plan import Landmark
from tunefleet.core.tensors import Array
from tunefleet.formats import mapped_files
from tunefleet.formats.onnx_files import describe
from tunefleet.models.reference import Reference
from tunefleet.models.single_nodes import CannotStep, Values
from tunefleet_workers.measure.model_check.differences import unexplained
from tunefleet_workers.measure.model_check.rounding import Rounding
from tunefleet_workers.measure.model_check.venues import OpenModel

_DRAWS = (0, 2, 4, 6, 1, 3, 5, 7, *range(8, 24))
"""Unrelated ones come first, since opposites tell nothing new of smooth functions."""
_FINE_DRAWS = tuple(itertools.product((0.1, 0.01), range(8)))
"""After a quantiser, a large move's own flips may hide that a result is on the next threshold."""
_NAMED_NODES = 6


@dataclass(frozen=True)
class Mismatch:
    message: str
    kernels: tuple[str, ...]
    """Those that ran since the last value that could be compared."""


class KernelCheck:
    def __init__(
        self, reference: Reference, landmarks: Sequence[Landmark], rtol: float | None, atol: float
    ) -> None:
        self._reference, self._landmarks, self._rtol, self._atol = reference, landmarks, rtol, atol
        self._known: Values = {}
        self._unchecked: list[str] = []
        self._last_needed: dict[str, int] = {}
        self.draws: Values = {}
        """The random values of the last run."""
        self.mismatches: list[Mismatch] = []

    def run(self, session: OpenModel, feed: dict[str, Array]) -> list[Any]:
        """Returns the reference's outputs. Raises `CannotStep`."""
        self._reference.start_sample()
        self._known, self._unchecked, self.draws = dict(feed), [], {}
        self._plan_forgetting(feed)
        results = session.run_observed(feed, self._at_landmark)
        expected = self._reference.evaluate(self._reference.outputs, self._known)
        for name, ours, exact in zip(self._reference.outputs, results, expected, strict=True):
            if isinstance(exact, np.ndarray):
                self._compare(name, np.asarray(ours), exact)
        return expected

    def _plan_forgetting(self, feed: Values) -> None:
        """Keeping every value could take more memory than the weights do."""
        known, outputs = set(feed), self._reference.outputs
        for number, wanted in enumerate([*([each.value] for each in self._landmarks), outputs]):
            steps = self._reference.steps_to(wanted, known)
            self._last_needed |= dict.fromkeys([*self._reference.read_by(steps), *wanted], number)
            known.update(wanted)
        self._last_needed |= dict.fromkeys([*feed, *self._reference.drawn], len(self._landmarks))

    def _at_landmark(self, number: int, result: Array) -> None:
        landmark = self._landmarks[number]
        self._unchecked += landmark.kernels
        if not self._reference.computes(name := landmark.value):
            return
        ours = _as_in_onnx(result, landmark)
        if name in self._reference.drawn:
            self._known[name] = self.draws[name] = ours.copy()
            return
        (exact,) = self._reference.evaluate([name], self._known)
        if isinstance(exact, np.ndarray) and exact.dtype == result.dtype:
            is_whole = ours.size == exact.size
            self._compare(name, ours.reshape(exact.shape) if is_whole else ours, exact)
            if is_whole:
                ours[...] = exact.reshape(ours.shape)
            self._unchecked = []
        self._known[name] = exact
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
        for share, draw in (*((1, draw) for draw in _DRAWS), *_FINE_DRAWS):
            with suppress(CannotStep):
                rounding = Rounding(draw, self._rtol, share)
                yield self._reference.evaluate([name], self._known, rounding)[0]


def _as_in_onnx(result: Array, landmark: Landmark) -> Array:
    """A view of it. It has the model's shape, whatever the order of its elements."""
    if landmark.layout == "plain" or result.ndim < 3:
        return result
    batch, channels, *pixels = result.shape
    return np.moveaxis(result.reshape(batch, *pixels, channels), -1, 1)
