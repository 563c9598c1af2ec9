"""Standard output and error that outlive their reader, so that a closed pipe costs no work."""

import errno
import io
import os
import sys
from typing import Any, TextIO

_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Forgiving(io.FileIO):
    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_HAS_GONE:
                self.failure = error
            return len(data)


def outlive_readers() -> None:
    sys.stdout, sys.stderr = _forgiving(sys.stdout), _forgiving(sys.stderr)


def lost_output() -> str | None:
    """Why standard output is incomplete, unless that is because nobody reads it."""
    sys.stdout.flush()
    raw = getattr(sys.stdout.buffer, "raw", None)
    return raw.failure.strerror if isinstance(raw, _Forgiving) and raw.failure else None


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _forgiving(stream: TextIO | None) -> TextIO:
    if stream is None:
        return open(os.devnull, "w")  # noqa: PTH123
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    # A job's name may hold characters that this terminal's encoding lacks.
    stream.reconfigure(errors="replace")
    if os.name != "posix":
        return stream
    raw = _Forgiving(stream.fileno(), "w", closefd=False)
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "replace", None, by_line)
