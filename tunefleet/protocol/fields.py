"""The kinds of value that users write, each read however it is usually typed."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from tunefleet.core import catalog
from tunefleet.core.limits import MAX_SECONDS
from tunefleet.core.ranges import SizeRange

_T = TypeVar("_T")


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in text):
        raise ValueError("control characters and line breaks are not allowed")
    return text.strip()


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("this is not text: it contains a NUL byte")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _listed(value: object) -> Sequence[object]:
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list | tuple) else [value]


def _sizes(value: object) -> object:
    """`1x128`, `1,128` or a list."""
    return re.split("[x×,]", value.lower()) if isinstance(value, str) else _listed(value)


def _is_range(value: object) -> bool:
    return isinstance(value, SizeRange | Mapping) or (isinstance(value, str) and ".." in value)


def read_range(value: object) -> SizeRange:
    """`1..512`, or its two ends by name."""
    if isinstance(value, str):
        if not (ends := re.fullmatch(r"\s*([0-9]{1,10})\s*\.\.\s*([0-9]{1,10})\s*", value)):
            raise ValueError(f"{value[:60]!r} is no range; give two whole numbers, as in 1..512")
        value = {"min": int(ends[1]), "max": int(ends[2])}
    if isinstance(value, Mapping):
        if set(value) != {"min", "max"}:
            raise ValueError('a range has just its two ends, as in {"min": 1, "max": 512}')
        value = {end: catalog.refuse_bool(size) for end, size in value.items()}
    return SizeRange.model_validate(value)


def _size_or_range(value: object) -> int | SizeRange:
    """Left to itself, a union would complain once for each of its members."""
    return read_range(value) if _is_range(value) else _SIZE.validate_python(value)


def _list_or_range(value: object) -> list[int] | SizeRange:
    values = _listed(value)
    if not any(map(_is_range, values)):
        return _SIZES.validate_python(values)
    if len(values) > 1:
        raise ValueError("give either a list of sizes or one range, as in 1,128 or 1..512")
    return read_range(values[0])


def _as_text(value: object) -> object:
    """YAML reads a name such as 2024 as a number."""
    return str(value) if type(value) in (int, float) else value


Number = Annotated[_T, BeforeValidator(catalog.refuse_bool)]
Label = Annotated[str, Field(max_length=200), AfterValidator(_printable), BeforeValidator(_as_text)]
Location = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")]
"""Kept exactly as the ONNX file has it."""
Source = Annotated[str, Field(min_length=1), AfterValidator(_storable)]
Seconds = Number[Annotated[float, Field(gt=0, le=MAX_SECONDS)]]
Priority = Annotated[Number[int], Field(ge=-1_000_000, le=1_000_000)]
Size = Annotated[Number[int], Field(ge=0, lt=2**31)]
_SizeList = Annotated[list[Size], Field(min_length=1)]
_SIZE, _SIZES = TypeAdapter[int](Size), TypeAdapter[list[int]](_SizeList)
DimValues = Annotated[_SizeList | SizeRange, BeforeValidator(_list_or_range)]
_ShapeSize = Annotated[Size | SizeRange, BeforeValidator(_size_or_range)]
Shape = Annotated[list[_ShapeSize], Field(max_length=16), BeforeValidator(_sizes)]
