"""The kinds of value that users write, each read however it is usually typed."""

import re
import unicodedata
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from tunefleet.core import catalog
from tunefleet.core.limits import MAX_SECONDS

_T = TypeVar("_T")


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in text):
        raise ValueError("control characters and line breaks are not allowed")
    return text.strip()


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("this is not text: it contains a NUL byte")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _listed(value: object) -> object:
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list | tuple) else [value]


def _sizes(value: object) -> object:
    """`1x128`, `1,128` or a list."""
    return re.split("[x×,]", value.lower()) if isinstance(value, str) else _listed(value)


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
Size = Annotated[Number[int], Field(ge=1, lt=2**31)]
DimValues = Annotated[list[Size], Field(min_length=1), BeforeValidator(_listed)]
Shape = Annotated[list[Size], Field(max_length=16), BeforeValidator(_sizes)]
