"""Has the host's own Python time PyTorch's kernels, if it has PyTorch."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from tunefleet.host.gpus import HostGpu
from tunefleet.local.devices import Device
from tunefleet_workers.packs import archive

_PROGRAM = Path(__file__).with_name("in_pytorch.py")


def time_operators(
    calls: list[dict[str, Any] | None], device: Device, python: str, limit_s: float
) -> list[float | None]:
    """None where there is no operator, or PyTorch gave no time for it."""
    found: list[float | None] = [None] * len(calls)
    if not any(calls):
        return found
    gpu, cores = (device, None) if isinstance(device, HostGpu) else (None, device)
    visible = {"CUDA_VISIBLE_DEVICES": gpu.uuid if gpu else ""}
    try:
        done = subprocess.run(
            [python, "-c", _PROGRAM.read_text(), "cuda" if gpu else "cpu", json.dumps(calls)],
            env=archive.hosts_environment() | visible,
            capture_output=True,
            timeout=max(0, limit_s),
            preexec_fn=partial(os.sched_setaffinity, 0, cores) if cores else None,
        )
        output, last = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        cause = (last or ["it crashed"])[0] if done.returncode else None
    except subprocess.TimeoutExpired as late:
        output, cause = late.stdout or b"", f"it took over {limit_s:.0f} s; give more --seconds"
    except OSError as error:
        output, cause = b"", error.strerror
    for line in output.splitlines():
        if line.startswith(b"time "):
            found[int(line.split()[1])] = float(line.split()[2])
    if cause is not None:
        print(f"PyTorch was not timed in full ({python}: {cause})", flush=True)
    return found
