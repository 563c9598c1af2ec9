"""Keeps a busy cluster's writes from waking the scheduler one by one.

A pass costs nearly as much for one changed batch as for ten.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE_OF_A_CORE = 0.1
_BURST_S = 0.1
"""Of processor time. A quiet cluster's passes stay within it, and are never put off."""
_LONGEST_REST_S = 0.02


class Pacer:
    def __init__(self) -> None:
        self._credit_s = _BURST_S
        self._counted_at = time.monotonic()

    @contextmanager
    def paced(self) -> Iterator[None]:
        """Rests afterwards, if such work has lately taken more than its share."""
        started = time.thread_time()
        yield
        if rest_s := self.rest_after(time.thread_time() - started, time.monotonic()):
            time.sleep(rest_s)

    def rest_after(self, spent_s: float, now: float) -> float:
        earned_s = (now - self._counted_at) * _SHARE_OF_A_CORE
        credit_s = min(self._credit_s + earned_s, _BURST_S) - spent_s
        self._credit_s = max(credit_s, -_LONGEST_REST_S * _SHARE_OF_A_CORE)
        self._counted_at = now
        return max(0, -self._credit_s / _SHARE_OF_A_CORE)
