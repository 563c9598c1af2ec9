"""The element types that kernels may take, and how closely their results must agree."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Precision = Literal["model", "bf16", "int8", "auto"]
"""What a model's matmuls and convolutions multiply in: its own types, fewer bits, or a mix."""
Narrow = Literal["bf16", "int8"]

IN_A_WORD = {"uint8": 4, "int8": 4, "bfloat16": 2, "int16": 2}
"""How many values of these types one lane of a dot product takes."""
LONGEST_SUM_OF_BYTES = 2**31 // 255**2


class FloatFormat(NamedTuple):
    epsilon: float
    tolerance: float


@dataclass(frozen=True)
class CustomType:
    """What a plugin says of a type of its own, as a `tunefleet.Datatype`."""

    name: str
    bits: int
    operations: Mapping[str, str] = field(default_factory=dict)
    """A C function for each TIR node, such as `Add` or `LT`, or intrinsic, such as `exp`."""
    casts: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """A C function for each (from, to), such as ("float32", name)."""
    numpy_type: str | None = None
    """One with the same bits. Without it, tensors are made and read by casts from and to floats."""
    tolerance: float = 1e-4
    """The relative error that rounding may cause."""

    @property
    def dtype(self) -> str:
        return f"custom[{self.name}]{self.bits}"


FLOATS = {
    "float16": FloatFormat(2.0**-10, 1e-2),
    "bfloat16": FloatFormat(2.0**-7, 4e-2),
    "float32": FloatFormat(2.0**-23, 1e-4),
    "float64": FloatFormat(2.0**-52, 1e-10),
}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
SUPPORTED = (*FLOATS, *INTEGERS, "bool")
CUSTOM = re.compile(r"custom\[(\w+)\](\d*)")
"""A plugin's type: its name, and its width."""

_ACCUMULATORS = {"float16": "float32", "bfloat16": "float32", "int8": "int32", "uint8": "int32"}
_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "bf16": "bfloat16",
}


def canonical(name: str) -> str:
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def wide(dtype: str) -> str:
    """The type that sums are kept in."""
    return _ACCUMULATORS.get(dtype, dtype)


def item_size(dtype: str) -> int:
    bits = "".join(character for character in dtype.rpartition("]")[2] if character.isdigit())
    return max(1, int(bits or 8) // 8)


def custom_name(dtype: str) -> str | None:
    return match[1] if (match := CUSTOM.fullmatch(dtype)) else None


def storage(dtype: str) -> str:
    """The type of the tensors that a kernel takes."""
    return f"uint{match[2]}" if (match := CUSTOM.fullmatch(dtype)) else dtype
