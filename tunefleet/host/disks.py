"""Whether a folder's disk has room."""

import errno
import os
import tempfile
from pathlib import Path

_ROOM_BYTES = 1 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_full(folder: Path) -> bool:
    """It asks for some, since a quota or a reserve makes the free space a poor guide."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=existing) as trial:
            os.posix_fallocate(trial.fileno(), 0, _ROOM_BYTES)
    except OSError as error:
        return error.errno in _FULL
    return False
