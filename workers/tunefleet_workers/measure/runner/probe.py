"""The health check's inside: what a trial needs of its device, with no user's code."""

import mmap
import os
import tempfile

import numpy as np

from tunefleet.compiler.patches.thread_pool import start_thread_pool

_SIZE = 128
_LIBRARY_BYTES = 1 << 20


def check_health(_: None) -> None:
    with tempfile.NamedTemporaryFile() as library:
        library.write(bytes(_LIBRARY_BYTES))
        library.flush()
        mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC).close()
    cores = os.sched_getaffinity(0)
    start_thread_pool()
    # Small whole numbers, so that the vector unit's sums must equal the integer unit's.
    whole = np.random.default_rng(0).integers(-8, 8, (_SIZE, _SIZE))
    floats, expected = whole.astype(np.float32), whole @ whole
    for core in cores:
        os.sched_setaffinity(0, {core})
        if not np.array_equal(floats @ floats, expected):
            raise ArithmeticError(f"core {core} multiplies matrices wrongly")
