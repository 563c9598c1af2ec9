"""An operator as the command line has it: `matmul:m=512,n=512,k=512,dtype=float16`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunefleet.errors import BadInput


def read_operator(text: str) -> dict[str, Any]:
    """As a workload's fields."""
    name, _, listed = text.partition(":")
    items = [item for item in listed.split(",") if item.strip()]
    params = read_pairs(items, name.strip(), "matmul:m=512,n=512,k=512")
    dtype = params.pop("dtype", None)
    return {"op": name, "params": params, "dtype": dtype}


def write_operator(name: str, params: Mapping[str, object]) -> str:
    values = (str(value).lower() if isinstance(value, bool) else value for value in params.values())
    listed = ",".join(f"{key}={value}" for key, value in zip(params, values, strict=True))
    return f"{name}:{listed}" if listed else name


def read_pairs(items: Sequence[str], label: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise BadInput(f"{label}: '{item.strip()}' is not NAME=VALUE (as in {example})")
        if name in pairs:
            raise BadInput(f"{label}: '{name}' is given twice; give it once, as in {example}")
        pairs[name] = value
    return pairs
