"""Steps over the fields of a protobuf message without parsing them, and so without copying any."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_NUMBER = 10


class EndsEarly(ValueError):
    """A field runs past the end of its message."""


class Field(NamedTuple):
    number: int
    start: int
    """Of its tag."""
    value_start: int
    end: int


def fields_of(data: mmap.mmap, start: int, end: int) -> Iterator[Field]:
    """Raises `ValueError` for what is no message."""
    while start < end:
        tag, value_start = _read_number(data, start, end)
        if tag & 7 == _SIZED:
            length, value_start = _read_number(data, value_start, end)
        elif tag & 7 == _NUMBER:
            length = _read_number(data, value_start, end)[1] - value_start
        elif (length := _FIXED_BYTES.get(tag & 7, 0)) == 0:
            raise ValueError("no field has this type")
        if tag >> 3 == 0:
            raise ValueError("no field has this number")
        if value_start + length > end:
            raise EndsEarly
        yield Field(tag >> 3, start, value_start, start := value_start + length)


def sized_field(number: int, value: bytes) -> bytes:
    return _number(number << 3 | _SIZED) + _number(len(value)) + value


def _number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)


def _read_number(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for count in range(_LONGEST_NUMBER):
        if start + count >= end:
            raise EndsEarly
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise ValueError("no number is this long")
