"""Loads TVM's CUDA support where TVM was imported without its compiler.

Upstream, `TVM_USE_RUNTIME_LIB=1` leaves that library out, and there is no call that loads it.
"""

import ctypes
from pathlib import Path

import tvm


def load_cuda_support() -> None:
    ctypes.CDLL(str(Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"))
