"""Writes and reads a zip in one pass, in chunks.

A zip that is written without seeking gives each member's size only after its content, so no reader
could find the end of a stored one in time. Ours therefore repeat that size in an extra field, which
other programs skip.
"""

import struct
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_HEADER = struct.Struct("<2xHH4xIIIHH")
"""After the signature: flags, method, checksum, two sizes, and the lengths of name and extras."""
_EXTRA, _SIZE = struct.Struct("<HH"), struct.Struct("<Q")
_MEMBER, _DIRECTORY, _END = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
_ZIP64_FIELD, _SIZE_FIELD = 0x0001, 0x6674
_SIZES_FOLLOW = 0x08
_INFLATE_BYTES = 16 << 10
"""At once. They may grow a thousandfold."""


class Damaged(Exception):
    """The stream is no zip, is cut short, or fails a checksum."""


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    chunks: Iterable[bytes]
    deflate: bool = False


def write(members: Iterable[Member]) -> Iterator[bytes]:
    """If a member's chunks raise, so does this, and what came before is no valid zip."""
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for member in members:
            entry = zipfile.ZipInfo(member.name, time.localtime()[:6])
            entry.file_size, entry.external_attr = member.size, 0o100644 << 16
            entry.compress_type = zipfile.ZIP_DEFLATED if member.deflate else zipfile.ZIP_STORED
            entry.extra = _EXTRA.pack(_SIZE_FIELD, _SIZE.size) + _SIZE.pack(member.size)
            with archive.open(entry, "w") as file:
                for chunk in member.chunks:
                    file.write(chunk)
                    yield sink.drain()
    yield sink.drain()


def read(chunks: Iterable[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each member's name and content. What is not read before asking for the next is skipped."""
    source = _Source(iter(chunks))
    while (signature := source.exactly(4)) == _MEMBER:
        flags, method, checksum, _, size, *lengths = _HEADER.unpack(source.exactly(_HEADER.size))
        name, extras = source.exactly(lengths[0]), _extra_fields(source.exactly(lengths[1]))
        if wide := extras.get(_SIZE_FIELD) or extras.get(_ZIP64_FIELD):
            size = int.from_bytes(wide[: _SIZE.size], "little")
        trailer_bytes = (24 if _ZIP64_FIELD in extras else 16) if flags & _SIZES_FOLLOW else 0
        content = source.inflated() if method == zipfile.ZIP_DEFLATED else source.take(size)
        checked = _checked(source, content, checksum, trailer_bytes)
        yield name.decode(errors="replace"), checked
        for _ in checked:
            pass
    if signature not in (_DIRECTORY, _END):
        raise Damaged("it is not a zip")
    source.exhaust()


class _Sink:
    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._written.append(data)
        return len(data)

    def drain(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class _Source:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._position = chunks, b"", 0

    def take(self, size: int) -> Iterator[bytes]:
        while size:
            yield (some := self._some(size))
            size -= len(some)

    def exactly(self, size: int) -> bytes:
        return b"".join(self.take(size))

    def inflated(self) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            while not inflater.eof:
                yield inflater.decompress(self._some(_INFLATE_BYTES))
        except zlib.error as error:
            raise Damaged(str(error)) from None
        self._position -= len(inflater.unused_data)

    def exhaust(self) -> None:
        for _ in self._chunks:
            pass

    def _some(self, most: int) -> bytes:
        while self._position == len(self._chunk):
            if (chunk := next(self._chunks, None)) is None:
                raise Damaged("it ends early")
            self._chunk, self._position = chunk, 0
        some = self._chunk[self._position : self._position + most]
        self._position += len(some)
        return some


def _checked(
    source: _Source, content: Iterator[bytes], checksum: int, trailer_bytes: int
) -> Iterator[bytes]:
    found = 0
    for chunk in content:
        found = zlib.crc32(chunk, found)
        yield chunk
    if trailer_bytes:
        checksum = int.from_bytes(source.exactly(trailer_bytes)[4:8], "little")
    if found != checksum:
        raise Damaged("a file's checksum is wrong")


def _extra_fields(extra: bytes) -> dict[int, bytes]:
    fields, position = {}, 0
    while position + _EXTRA.size <= len(extra):
        tag, length = _EXTRA.unpack_from(extra, position)
        position += _EXTRA.size + length
        fields[tag] = extra[position - length : position]
    return fields
