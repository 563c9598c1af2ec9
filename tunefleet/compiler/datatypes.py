"""Custom datatypes. TVM can name and schedule them, but neither save nor compile them."""

import re
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunefleet import dtypes
from tunefleet.errors import BadInput
from tunefleet.plugins.declarations import Datatype
from tunefleet.plugins.registry import supplied

_FIRST_CODE = 129
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max")
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_MOVE_VALUES_ONLY = ("if_then_else", "reinterpret", "call_extern", "call_pure_extern", "address_of")


def register(datatype: Datatype) -> None:
    # In a user's own process, as in a notebook, the later declaration is a correction.
    if supplied.key and supplied.datatypes.get(datatype.name, datatype) != datatype:
        raise ValueError(f"type {datatype.name} is declared twice, in different ways")
    supplied.datatypes[datatype.name] = datatype
    _answer_tvm()


@cache
def _answer_tvm() -> None:
    """Only once: TVM keeps the first functions that it finds, and frees replaced ones too late."""
    for name, function in (("code", _code_of), ("name", _name_of)):
        tvm.register_global_func(f"dtype.get_custom_type_{name}", function, override=True)


def require_known(text: str, label: str) -> None:
    for match in dtypes.CUSTOM.finditer(text):
        if match[1] not in supplied.datatypes:
            raise BadInput(f"{label}: {_unknown(match[1])}")


def with_widths(text: str) -> str:
    """TVM prints and saves a custom type without its width, and would read it back as 32 bits."""

    def declared(match: re.Match[str]) -> str:
        datatype = supplied.datatypes.get(match[1])
        return datatype.dtype if datatype else match[0]

    return dtypes.CUSTOM.sub(declared, text) if supplied.datatypes else text


def save_json(node: Any) -> str:
    return with_widths(str(tvm.ir.save_json(node)))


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


def _unknown(name: str) -> str:
    return (
        f"it uses the custom type '{name}', which no plugin of the job declares; "
        "add the plugin that does, as with --plugin FILE.py"
    )


def _code_of(name: str) -> int:
    if name not in supplied.datatypes:
        raise ValueError(_unknown(name))
    return _FIRST_CODE + list(supplied.datatypes).index(name)


def _name_of(code: int) -> str:
    return list(supplied.datatypes)[code - _FIRST_CODE]


def _datatype_of(value: Any) -> Datatype | None:
    return supplied.datatype_of(str(getattr(getattr(value, "ty", None), "dtype", "")))


def _function_for(datatype: Datatype, operation: str) -> str:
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
