"""Tells a full temporary folder from a fault of the request's."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tunefleet.errors import NoRoom, TunefleetError

_CAUSES = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def reporting_no_room() -> Iterator[None]:
    """It goes by the error's text, since only that comes back from a child or its compiler."""
    try:
        yield
    except (OSError, TunefleetError) as error:
        if cause := next((cause for cause in _CAUSES if cause in str(error)), None):
            raise NoRoom(
                f"the server's temporary folder has no room for this request ({cause}); "
                "free some space in its TMPDIR, and under `tunefleet up` in its home, and send the "
                "request again"
            ) from error
        raise
