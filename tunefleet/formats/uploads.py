"""What a client sends ahead of a job. A file stays on its disk, and is read a piece at a time."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tunefleet.core.limits import MAX_UPLOAD_BYTES, PIECE_BYTES
from tunefleet.errors import BadInput, TooLarge


@dataclass(frozen=True)
class Outgoing:
    id: str
    size: int
    name: str
    source: Path | bytes = field(repr=False)

    @classmethod
    def of_bytes(cls, content: bytes, name: str = "data") -> Self:
        return cls(hashlib.sha256(content).hexdigest(), len(content), name, content)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        with _reading(path):
            # A pipe can be read only once.
            if not path.is_file() or not (size := path.stat().st_size):
                return cls.of_bytes(read_whole(path), path.name)
            if size > MAX_UPLOAD_BYTES:
                raise TooLarge(
                    f"{path} is over the limit of {MAX_UPLOAD_BYTES >> 30} GiB for one file; "
                    "tune a part of the model, or save its weights in several files"
                )
            with path.open("rb") as file:
                key = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(key, size, path.name, path.absolute())

    @property
    def offsets(self) -> range:
        return range(0, self.size, PIECE_BYTES)

    def piece(self, offset: int) -> bytes:
        size = min(PIECE_BYTES, self.size - offset)
        if isinstance(self.source, bytes):
            return self.source[offset : offset + size]
        with _reading(self.source), self.source.open("rb") as file:
            file.seek(offset)
            content = file.read(size)
        if len(content) < size:
            raise self.changed()
        return content

    def changed(self) -> BadInput:
        return BadInput(f"{self.name} changed while it was being sent; send it again")


def read_whole(path: Path) -> bytes:
    with _reading(path):
        content = path.read_bytes()
    if not content:
        raise BadInput(f"{path} is empty; check that it was saved")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{path} cannot be read ({error.strerror}); check the path") from None
