"""Lowers custom datatypes, which TVM can name and schedule but not compile, to calls of C."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.patches.custom_types import save_json, with_widths
from tunefleet.core import dtypes
from tunefleet.core.dtypes import CustomType

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max")
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_MOVE_VALUES_ONLY = ("if_then_else", "reinterpret", "call_extern", "call_pure_extern", "address_of")


def lower(module: tvm.IRModule) -> tvm.IRModule:
    """With C calls for the operations on custom types, and unsigned integers for the types."""
    if not supplied.datatypes:
        return module
    nodes = tuple(getattr(tirx, name) for name in (*_ARITHMETIC, *_COMPARISONS))
    rewrites = [
        (nodes, _lower_operation),
        (tirx.Cast, lambda cast: _cast(cast.value, cast.ty.dtype, cast)),
        (tirx.FloatImm, _lower_constant),
        (tvm.ir.Call, _lower_call),
    ]
    text = save_json(tvm_ffi.structural_map(module, rewrites))
    return tvm.ir.load_json(dtypes.CUSTOM.sub(lambda match: f"uint{match[2]}", text))


def _datatype_of(value: Any) -> CustomType | None:
    return supplied.datatype_of(str(getattr(getattr(value, "ty", None), "dtype", "")))


def _function_for(datatype: CustomType, operation: str) -> str:
    if operation not in datatype.operations:
        raise ValueError(
            f"it needs '{operation}' for the type {datatype.name}; "
            "name a C function for that in the type's operations"
        )
    return datatype.operations[operation]


def _lower_operation(node: Any) -> Any:
    if (datatype := _datatype_of(node.a)) is None:
        return node
    function = _function_for(datatype, operation := type(node).__name__)
    if operation in _COMPARISONS:
        return tirx.NE(tirx.call_pure_extern("int32", function, node.a, node.b), tirx.const(0))
    return tirx.call_pure_extern(datatype.dtype, function, node.a, node.b)


def _lower_call(call: Any) -> Any:
    operation = str(getattr(call.op, "name", "")).rpartition(".")[2]
    if (datatype := _datatype_of(call)) is None or operation in _MOVE_VALUES_ONLY:
        return call
    return tirx.call_pure_extern(datatype.dtype, _function_for(datatype, operation), *call.args)


def _lower_constant(constant: Any) -> Any:
    if (datatype := _datatype_of(constant)) is None:
        return constant
    source = "float64" if ("float64", datatype.name) in datatype.casts else "float32"
    return _cast(tirx.FloatImm(source, constant.value), constant.ty.dtype, constant)


def _cast(value: Any, dtype: Any, unchanged: Any) -> Any:
    names = [str(value.ty.dtype), str(dtype)]
    involved = list(filter(None, map(supplied.datatype_of, names)))
    if not involved:
        return unchanged
    source, result = (dtypes.custom_name(name) or name for name in names)
    if source == result:
        return value
    for datatype in involved:
        if function := datatype.casts.get((source, result)):
            return tirx.call_pure_extern(with_widths(names[1]), function, value)
    raise ValueError(
        f"it casts {source} to {result}; name a C function for that in the casts of "
        f"{involved[0].name}"
    )
