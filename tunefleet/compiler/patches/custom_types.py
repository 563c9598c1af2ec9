"""Gives TVM the names of custom datatypes, and puts their widths back into what it writes.

Upstream, `tvm.target.datatype` is gone, and only two global functions that it used to register are
still asked for. A custom type is printed and saved without its width, and read back as 32 bits.
"""

import re
from functools import cache
from typing import Any

import tvm

from tunefleet.compiler.extensions import supplied
from tunefleet.core import dtypes
from tunefleet.core.dtypes import CustomType
from tunefleet.errors import BadInput

_FIRST_CODE = 129


def register(datatype: CustomType) -> None:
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
    def declared(match: re.Match[str]) -> str:
        datatype = supplied.datatypes.get(match[1])
        return datatype.dtype if datatype else match[0]

    return dtypes.CUSTOM.sub(declared, text) if supplied.datatypes else text


def save_json(node: Any) -> str:
    return with_widths(str(tvm.ir.save_json(node)))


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
