"""TVM's tensors as NumPy's arrays and back, sharing their memory. DLPack alone has no bfloat16."""

import ctypes
import math

import numpy as np
import tvm

from tunefleet.core import tensors
from tunefleet.core.tensors import Array

ALIGNMENT = 64
"""Of the data of every tensor that a kernel gets."""


def as_array(tensor: tvm.runtime.Tensor) -> Array:
    element, shape = tensors.numpy_type(str(tensor.dtype)), tuple(tensor.shape)
    memory = (ctypes.c_char * (math.prod(shape) * element.itemsize)).from_address(
        tensor.data_ptr() or 0
    )
    vars(memory)["owner"] = tensor
    return np.ndarray(shape, element, memoryview(memory))


def can_share(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.writeable and not array.ctypes.data % ALIGNMENT


def as_tensor(array: Array) -> tvm.runtime.Tensor:
    """For an array that `can_share`."""
    content = tvm.runtime.from_dlpack(array.reshape(-1).view(np.uint8))
    return content._create_view(array.shape, str(array.dtype))
