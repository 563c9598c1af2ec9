"""Stands an empty package in for `tvm.s_tir.tensor_intrin`, so that its modules load one by one.

Upstream, `TuneContext`, dlight and stock's build function all import the package, which registers
every intrinsic of every target. That takes some 20 s.
"""

import importlib
import sys
import types
from pathlib import Path

from tvm import s_tir

_INTRINSICS_PACKAGE = "tvm.s_tir.tensor_intrin"
_CPU_INTRINSICS = ("x86", "arm_cpu")


def skip_intrinsics_import() -> None:
    if _INTRINSICS_PACKAGE not in sys.modules:
        package = types.ModuleType(_INTRINSICS_PACKAGE)
        package.__path__ = [str(Path(s_tir.__file__).with_name("tensor_intrin"))]
        sys.modules[_INTRINSICS_PACKAGE] = s_tir.tensor_intrin = package


def load_for_cpus(name: str) -> None:
    """Import the CPUs' modules until one of them has registered this intrinsic."""
    skip_intrinsics_import()
    for family in _CPU_INTRINSICS:
        if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
            importlib.import_module(f"{_INTRINSICS_PACKAGE}.{family}")
