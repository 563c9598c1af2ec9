"""Stops a test's own processes for a while."""

from contextlib import contextmanager, suppress

import psutil


def signal_all(processes, how):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            how(process)


@contextmanager
def frozen(process):
    processes = [process, *process.children()]
    signal_all(processes, psutil.Process.suspend)
    try:
        yield
    finally:
        signal_all(processes, psutil.Process.resume)
