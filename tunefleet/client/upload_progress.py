"""Shows how far a large upload has got, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.table import Table
from rich.text import Text

from tunefleet.client import display

_LARGE_BYTES = 16 << 20


class UploadProgress:
    """A bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, is_wanted: bool) -> None:
        self.done = self._total = 0
        self._is_wanted, self._console = is_wanted, display.console(stderr=True)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._line, self._line_at = "", float("-inf")

    @contextmanager
    def of(self, total_bytes: int) -> Iterator[None]:
        self._total = total_bytes
        if self._is_shown and self._console.is_terminal and not self._console.is_jupyter:
            self._live.start()
        try:
            yield
        finally:
            if self._live.is_started:
                self._live.stop()

    def show(self, name: str, done_bytes: int) -> None:
        self.done = done_bytes
        if not self._is_shown:
            return
        line = f"Uploading {name}: {done_bytes >> 20:,} of {self._total >> 20:,} MiB"
        line += f" ({100 * done_bytes // self._total}%)"
        is_due = time.monotonic() - self._line_at >= display.PLAIN_LINE_EVERY_S
        if self._live.is_started:
            row = Table.grid(padding=(0, 1))
            row.add_row(display.bar(done_bytes / self._total), Text(line))
            self._live.update(row, refresh=True)
        elif line != self._line and (is_due or done_bytes == self._total):
            self._line, self._line_at = line, time.monotonic()
            self.say(line)

    def say(self, message: str) -> None:
        if self._is_wanted:
            print(message, file=sys.stderr, flush=True)

    @property
    def _is_shown(self) -> bool:
        return self._is_wanted and self._total >= _LARGE_BYTES
