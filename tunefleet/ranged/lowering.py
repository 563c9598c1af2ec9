"""Compiles the functions that this package writes."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler.patches import loop_vectors
from tunefleet.compiler.unscheduled import named_module

_PIPELINE = "tunefleet_ranged"


def build_written(functions: Mapping[str, Any], target: dict[str, Any] | str) -> Any:
    """They are flat and vectorised already, so most of TVM's passes would only take time."""
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)
    target = loop_vectors.target_for(functions.values(), target)
    return tirx.build(named_module(functions), target=target, pipeline=_PIPELINE)


def _pipeline() -> tuple[Any, Any, Any]:
    _, for_host, for_device = tirx.get_tir_pipeline("default")
    passes = [tirx.transform.MakePackedAPI(), tirx.transform.BF16StorageLegalize()]
    return tvm.transform.Sequential(passes), for_host, for_device
