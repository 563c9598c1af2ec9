"""Times several kernels side by side.

Each has its own process, which is stopped while another is timed: every library's thread pool
keeps spinning after a call, and would slow the next one down.
"""

import math
import os
import random
import signal
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

ROUNDS = 31


def environment() -> dict[str, str]:
    """All the cores for everyone, and OpenBLAS's own choice of kernels."""
    threads = str(len(os.sched_getaffinity(0)))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS", "TUNEFLEET"))}
    return inherited | {"TVM_NUM_THREADS": threads}


def interleave(
    operator: str, contenders: Mapping[str, Sequence[str]], module: str = "benchmarks.contender"
) -> dict[str, list[float]]:
    """Each contender's time in each round. `contenders` holds arguments for the module."""
    start = [sys.executable, "-m", module, operator]
    return interleave_commands({name: [*start, *rest] for name, rest in contenders.items()})


def interleave_commands(
    commands: Mapping[str, Sequence[str]], tolerance: float = 1e-6
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        processes, agreed = {}, None
        for name, command in commands.items():
            process = processes[name] = stack.enter_context(
                subprocess.Popen(
                    command,
                    env=environment() | {"TVM_BIND_THREADS": "0"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    bufsize=1,
                )
            )
            stack.callback(process.kill)
            if result := _read(process).split()[1:]:
                checksum, scale = map(float, result)
                agreed = checksum if agreed is None else agreed
                if not math.isclose(checksum, agreed, abs_tol=tolerance * scale):
                    raise RuntimeError(f"{name} computes another result: {checksum}, not {agreed}")
            process.send_signal(signal.SIGSTOP)
        rng = random.Random(0)
        for _ in range(ROUNDS):
            for name in rng.sample(list(processes), len(processes)):
                process = processes[name]
                process.send_signal(signal.SIGCONT)
                print(file=process.stdin, flush=True)
                samples[name].append(float(_read(process)))
                process.send_signal(signal.SIGSTOP)
    return samples


def speed(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How many times faster we are: the median over the rounds, so that drift cancels."""
    return statistics.median(other / own for own, other in zip(ours, theirs, strict=True))


def _read(process: subprocess.Popen[str]) -> str:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        raise RuntimeError(f"{process.args!r} ended with {process.wait()}")
    return line
