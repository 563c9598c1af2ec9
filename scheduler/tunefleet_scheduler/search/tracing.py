"""Turns one search's chosen candidates into traces."""

from contextlib import suppress

import tvm
import tvm_ffi

from tunefleet.compiler import traces
from tunefleet.kernel import TraceJson
from tunefleet_scheduler.search.choices import Candidate, Space
from tunefleet_scheduler.search.device_space import DeviceSpace

_AUDITED_DRAFTS = 6
_WORTH_DRAFTING = 16
"""Proposals. Up to one batch, TVM's share of a search is too small to do without its checks."""


class Tracer:
    """Drafts serve once the first few have come out exactly as TVM's own traces."""

    def __init__(self, space: Space, module: tvm.IRModule, count: int) -> None:
        self._space, self._module = space, module
        self._drafter = (
            space if isinstance(space, DeviceSpace) and count > _WORTH_DRAFTING else None
        )
        self._agreed = 0

    def trace_of(self, candidate: Candidate) -> TraceJson | None:
        """None if TVM refuses it, or if it leaves the function as it is."""
        draft = self._draft(candidate)
        if draft is not None and self._agreed >= _AUDITED_DRAFTS:
            return draft
        trace = self._scheduled(candidate)
        if draft is not None:
            self._agreed += 1
            if draft != trace:
                self._drafter = None
        return trace

    def _draft(self, candidate: Candidate) -> TraceJson | None:
        with suppress(Exception):
            return self._drafter.draft(candidate) if self._drafter else None
        self._drafter = None
        return None

    def _scheduled(self, candidate: Candidate) -> TraceJson | None:
        try:
            schedule = self._space.schedule(candidate)
        except Exception:
            return None
        is_default = tvm_ffi.structural_equal(schedule.mod, self._module)
        return None if is_default else traces.encode(schedule.trace)
