"""Stores a constant of no elements as a view of one element.

Upstream, a library with a constant of the shape [1, 0, 32] is written, but cannot be loaded.
"""

from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunefleet.compiler import bindings


def as_views(module: tvm.IRModule) -> tvm.IRModule:
    return bindings.replace_constants(module, _as_view)


def _as_view(constant: Any) -> Any:
    value = constant.value
    if not isinstance(value, tvm.runtime.Tensor) or all(value.shape):
        return constant
    one, shape = relax.const(np.zeros(1), str(value.dtype)), relax.ShapeExpr([*value.shape])
    return relax.call_pure_packed("vm.builtin.reshape", one, shape, ty_args=constant.ty)
