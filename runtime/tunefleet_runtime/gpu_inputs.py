"""Checks a GPU model's inputs, which on a CPU the model's own library does."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tunefleet_runtime import native
from tunefleet_runtime.errors import InvalidArgument

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def checked(described: Mapping[str, Any], given: Mapping[str, native.Array]) -> list[native.Array]:
    """In the model's order. `described` is the content of its file of ports."""
    names = [port["name"] for port in described["inputs"]]
    for name in (name for name in [*given, *names] if (name in given) != (name in names)):
        takes, fault = ", ".join(map(repr, names)), "unknown" if name in given else "missing"
        raise InvalidArgument(f"input {name!r} is {fault}; the model takes {takes or 'nothing'}")
    sizes = _Sizes(described["sizes"])
    for port in described["inputs"]:
        _require_fit(port, array := given[port["name"]])
        for axis, number in enumerate(port["symbols"]):
            if number is not None:
                sizes.learn(number, array.shape[axis], port["name"], axis)
    for place, first, second in described["equal_sizes"]:
        if (a := sizes.value(first)) != (b := sizes.value(second)):
            raise InvalidArgument(f"these inputs give {place} sizes that do not fit: {a} and {b}")
    for name, size in described["index_limits"]:
        indices, limit = given[name].ravel(), sizes.value(size)
        if (outside := indices[(indices < -limit) | (indices >= limit)]).size:
            raise InvalidArgument(
                f"input {name!r} has the index {outside[0]}, "
                f"which is out of range for a size of {limit}"
            )
    return [given[name] for name in names]


def _require_fit(port: Mapping[str, Any], array: native.Array) -> None:
    name, shape = port["name"], port["shape"]
    if array.dtype.name != port["dtype"]:
        raise InvalidArgument(
            f"input {name!r} holds {array.dtype.name}, but the model takes {port['dtype']}"
        )
    pairs = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(wanted not in (None, size) for size, wanted in pairs):
        raise InvalidArgument(
            f"input {name!r} has the shape {list(array.shape)}, but the model was tuned for {shape}"
        )


class _Sizes:
    def __init__(self, table: list[dict[str, Any]]) -> None:
        self._table, self._known = table, dict[int, tuple[int, str]]()

    def learn(self, number: int, size: int, name: str, axis: int) -> None:
        low, high = self._table[number]["low"], self._table[number]["high"]
        first, origin = self._known.setdefault(number, (size, f"axis {axis} of {name!r}"))
        if size != first or not low <= size <= high:
            cause = f"the model was tuned for {low}..{high}"
            cause = cause if size == first else f"{origin} has the size {first}"
            raise InvalidArgument(f"input {name!r} has the size {size} on axis {axis}, but {cause}")

    def value(self, size: Any) -> int:
        """A number, or terms that each have a factor and the numbers of the sizes to multiply."""
        if isinstance(size, int):
            return size
        return int(sum(math.prod(map(self._numbered, numbers), start=n) for n, *numbers in size))

    def _numbered(self, number: int) -> int:
        if (operation := self._table[number]["operation"]) is None:
            return self._known[number][0]
        return _OPERATIONS[operation](*map(self.value, self._table[number]["operands"]))
