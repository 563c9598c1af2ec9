"""Steps for children that misbehave on request."""

import ctypes
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tunefleet.errors import BadInput

_kept = []


def act(what):
    if what == "raise":
        raise KeyError("no such thing")
    if what == "refuse":
        raise BadInput("that is wrong")
    if what == "segfault":
        print("last words", flush=True)
        ctypes.string_at(0)
    if what == "exit":
        os._exit(7)
    if what == "hang":
        signal.pause()
    if what == "hang deaf":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.pause()
    while what == "eat":
        _kept.append(b"x" * (8 << 20))
        time.sleep(0.005)
    if what == "leak":
        _kept.append(b"x" * (600 << 20))
    return os.getpid()


def litter(_):
    return tempfile.mkstemp()[1], subprocess.Popen(["sleep", "600"]).pid


def environment(_):
    return dict(os.environ)


def affinity(_):
    return os.sched_getaffinity(0)


def log_until(request):
    """Note the start in a log, wait for a file to appear, and note the end."""
    log, name, release = request
    with Path(log).open("a", buffering=1) as lines:
        lines.write(f"{name} starts\n")
        while not Path(release).exists():
            time.sleep(0.005)
        lines.write(f"{name} ends\n")
