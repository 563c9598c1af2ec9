"""Each service's memory over a long run of real trials."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.scale.cluster import Cluster, running
from tests.support import servers

EARLY, LATE = 500, 5000
_TRIALS_PER_JOB = 250
_OPERATORS = ("matmul:m={n},n=96,k=64", "dense:m=48,n={n},k=96,bias=true,relu=true")


def peaks(folder: Path) -> Iterator[tuple[int, Counter[str]]]:
    """After each job: the trials spent so far, and each service's most bytes during it."""
    with running(folder) as cluster:
        cluster.start_real_services()
        cluster.start("flower", "--port", str(servers.free_port()))
        for number, text in zip(range(LATE // _TRIALS_PER_JOB), itertools.cycle(_OPERATORS)):
            job_id = cluster.submit(text.format(n=48 + 8 * number), trials=_TRIALS_PER_JOB)
            peak: Counter[str] = Counter()
            while (job := cluster.api.job(job_id)).finished_at is None:
                peak |= _sizes(cluster)
                time.sleep(2)
            if job.trials != _TRIALS_PER_JOB:
                raise RuntimeError(f"a job ended after {job.trials} trials; see {folder}")
            yield (number + 1) * _TRIALS_PER_JOB, peak


def _sizes(cluster: Cluster) -> Counter[str]:
    """Proportional set sizes, so that the pages which forks share count once."""
    sizes: Counter[str] = Counter()
    for name, process in cluster.processes():
        # A linker lives for a moment, and whether a sample meets one is chance.
        with suppress(psutil.Error):
            if name in cluster.services and "python" in process.exe():
                sizes[name] += process.memory_full_info().pss
    return sizes
