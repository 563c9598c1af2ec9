"""The structures of `include/tunefleet.h`, and NumPy's arrays as its tensors."""

import ctypes
import math
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefleet_runtime import errors

Array = NDArray[Any]

_ERRORS = {1: errors.CannotLoad, 2: errors.InvalidArgument}


class Failure(ctypes.Structure):
    _fields_ = (("code", c_int32), ("message", c_char * 1020))

    def exception(self) -> errors.Error:
        return _ERRORS.get(self.code, errors.RunFailed)(self.message.decode(errors="replace"))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )

    @classmethod
    def over(cls, name: str, array: Array) -> "Tensor":
        """The array must outlive it."""
        shape = (c_int64 * array.ndim)(*array.shape)
        return cls(name.encode(), _name_of(array.dtype), array.ndim, shape, array.ctypes.data)

    def view(self) -> Array:
        element, shape = element_type(self.dtype), self.shape[: self.rank]
        memory = (c_char * (math.prod(shape) * element.itemsize)).from_address(self.data)
        return np.ndarray(shape, element, memoryview(memory))


class Tensors(ctypes.Structure):
    _fields_ = (("count", c_int32), ("items", POINTER(Tensor)))

    def each(self) -> list[Tensor]:
        return list(self.items[: self.count])


Observer = CFUNCTYPE(c_int, c_int32, POINTER(Tensors))


class Model(ctypes.Structure):
    _fields_ = (
        ("open", CFUNCTYPE(c_void_p, c_char_p, c_int32, POINTER(Failure))),
        (
            "run",
            CFUNCTYPE(POINTER(Tensors), c_void_p, POINTER(Tensors), c_void_p, POINTER(Failure)),
        ),
        ("release", CFUNCTYPE(None, POINTER(Tensors))),
        ("close", CFUNCTYPE(None, c_void_p)),
        ("threads", CFUNCTYPE(c_int32, c_void_p)),
        ("inputs", POINTER(Tensors)),
        ("outputs", POINTER(Tensors)),
        ("metadata_json", c_char_p),
    )


class States(ctypes.Structure):
    _fields_ = (
        ("open", CFUNCTYPE(c_void_p, c_void_p, POINTER(Failure))),
        ("run", CFUNCTYPE(POINTER(Tensors), c_void_p, POINTER(Tensors), POINTER(Failure))),
        ("length", CFUNCTYPE(c_int64, c_void_p)),
        ("rewind", CFUNCTYPE(None, c_void_p, c_int64)),
        ("close", CFUNCTYPE(None, c_void_p)),
        ("is_cache", CFUNCTYPE(c_int, c_int, c_int32)),
    )


class Clock(ctypes.Structure):
    _fields_ = (
        ("step_count", POINTER(c_int32)),
        ("value_count", POINTER(c_int32)),
        (
            "run",
            CFUNCTYPE(POINTER(Tensors), c_void_p, c_void_p, POINTER(Tensors), POINTER(Failure)),
        ),
    )


@cache
def element_type(name: bytes) -> np.dtype[Any]:
    try:
        return np.dtype(name.decode())
    except TypeError:
        raise errors.Error(f"NumPy has no {name.decode()} until you import ml_dtypes") from None


@cache
def _name_of(element: np.dtype[Any]) -> bytes:
    return element.name.encode()
