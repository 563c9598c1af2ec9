"""An operator's multiply-adds on registers alone: the speed that no schedule of it can beat."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

_SUMS = 12
"""Enough independent sums to fill two multiply-add units, in sixteen registers."""

_SOURCE = """
typedef float vector __attribute__((vector_size({vector_bytes})));
void run(long steps) {{
#pragma omp parallel num_threads({cores})
  {{
    vector a = {{1e-3f}}, b = {{1e-3f}}, {sums};
    for (long step = 0; step < steps; step++) {{ {step} }}
  }}
}}
"""
# The empty statement hides the values, or the compiler would fold the loop away.
_STEP = 's{n} += a * b; asm volatile("" : "+{register}"(s{n}), "+{register}"(a));'


def multiply_adds(flop_count: int, vector_bits: int) -> Callable[[], object]:
    cores = len(os.sched_getaffinity(0))
    register = "v" if os.uname().machine == "x86_64" else "w"
    source = _SOURCE.format(
        vector_bytes=vector_bits // 8,
        cores=cores,
        sums=", ".join(f"s{n} = {{0}}" for n in range(_SUMS)),
        step=" ".join(_STEP.format(n=n, register=register) for n in range(_SUMS)),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "peak.so"))
        flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, "-xc", "-", "-o", path], input=source.encode(), check=True)
        library = ctypes.CDLL(path)
    steps = ctypes.c_long(flop_count // (2 * _SUMS * cores * vector_bits // 32))
    return lambda: library.run(steps)
