"""Values of a plugin's datatype, as NumPy numbers and as the bits that kernels take."""

import ctypes
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tunefleet.compiler import c_sources
from tunefleet.compiler.extensions import PluginError
from tunefleet.core.dtypes import CustomType
from tunefleet.core.tensors import Array, numpy_type

_C_FLOATS = {"float64": "double", "float32": "float"}
_LOOP = """
#include <stdint.h>
{result} {function}({source});
__attribute__((visibility("default"))) void convert({source}* from, {result}* to, int64_t count) {{
  for (int64_t n = 0; n < count; n++) to[n] = {function}(from[n]);
}}
"""


def is_complex(datatype: CustomType) -> bool:
    return datatype.numpy_type is not None and _twin(datatype).kind == "c"


def encode(datatype: CustomType, values: Array) -> Array:
    storage = f"uint{datatype.bits}"
    if datatype.numpy_type is not None:
        return np.array(values, _twin(datatype), order="C").view(storage)
    source = _float_for(datatype, encoding=True)
    return _convert(datatype.casts[source, datatype.name], values, source, storage)


def decode(datatype: CustomType, bits: Array) -> Array:
    if datatype.numpy_type is not None:
        twin = _twin(datatype)
        return bits.view(twin).astype(twin if twin.kind in "cfiu" else np.float32)
    result = _float_for(datatype, encoding=False)
    return _convert(datatype.casts[datatype.name, result], bits, str(bits.dtype), result)


def _twin(datatype: CustomType) -> np.dtype[np.generic]:
    twin = numpy_type(datatype.numpy_type or "")
    if 8 * twin.itemsize != datatype.bits:
        raise PluginError(f"type {datatype.name} has {datatype.bits} bits, and {twin} has not")
    return twin


def _float_for(datatype: CustomType, encoding: bool) -> str:
    for name in _C_FLOATS:
        if ((name, datatype.name) if encoding else (datatype.name, name)) in datatype.casts:
            return name
    raise PluginError(
        f"values of type {datatype.name} cannot be made and checked; "
        "give it a numpy_type, or casts from and to float32"
    )


def _convert(function: str, values: Array, source: str, result: str) -> Array:
    given, converted = np.array(values, source, order="C"), np.empty(np.shape(values), result)
    addresses = (ctypes.c_void_p(array.ctypes.data) for array in (given, converted))
    _loop_over(function, source, result).convert(*addresses, ctypes.c_int64(given.size))
    return converted


@cache
def _loop_over(function: str, source: str, result: str) -> ctypes.CDLL:
    source, result = (_C_FLOATS.get(name, f"{name}_t") for name in (source, result))
    text = _LOOP.format(function=function, source=source, result=result)
    library = Path(tempfile.mkdtemp(), "convert.so")
    c_sources.link_objects([c_sources.compile_object(text, "convert", None)], library, None)
    return ctypes.CDLL(str(library))
