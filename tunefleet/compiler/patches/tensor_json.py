"""Writes the large tensors of an IR file itself, in TVM's own format.

Upstream, `save_json` holds several copies of each tensor, and encodes a few megabytes a second.
"""

import base64
import struct
import uuid
from typing import IO, Any

import numpy as np
import tvm

from tunefleet.compiler.host_tensors import as_array
from tunefleet.formats import mapped_files

_MAGIC, _CPU = 0xDD5E40F096B4A13F, 1
_CHUNK_BYTES = 3 << 20
"""A multiple of 3, so that the chunks' encodings can be joined."""


class LargeConstants:
    def __init__(self) -> None:
        self._by_text: dict[str, tvm.runtime.Tensor] = {}

    def stand_in(self, constant: Any) -> Any:
        """A constant of the same type, whose small value marks its place in the text."""
        mark = tvm.runtime.tensor(np.frombuffer(uuid.uuid4().bytes, np.uint8))
        text = base64.b64encode(_header_of(mark) + as_array(mark).tobytes()).decode()
        # As TVM's JSON has it.
        self._by_text[text.replace("/", "\\/")] = constant.value
        return tvm.ir.GenericConst(mark, constant.ty)

    def save_json(self, module: tvm.IRModule, file: IO[bytes]) -> None:
        """As `tvm.ir.save_json` would for the module without the stand-ins."""
        first, *others = str(tvm.ir.save_json(module)).split('"')
        if self._by_text.keys() - others:
            raise ValueError("TVM no longer saves tensors in the form that tunefleet knows")
        file.write(first.encode())
        for text in others:
            if (tensor := self._by_text.get(text)) is None:
                file.write(f'"{text}'.encode())
            else:
                _write(tensor, file)


def _write(tensor: tvm.runtime.Tensor, file: IO[bytes]) -> None:
    header, data = _header_of(tensor), as_array(tensor).reshape(-1).view(np.uint8).data
    start = -len(header) % 3
    file.write(b'"' + base64.b64encode(header + data[:start]))
    for offset in range(start, len(data), _CHUNK_BYTES):
        file.write(base64.b64encode(data[offset : offset + _CHUNK_BYTES]))
    mapped_files.drop_pages()


def _header_of(tensor: tvm.runtime.Tensor) -> bytes:
    kind, shape = tvm.DataType(str(tensor.dtype)), tuple(tensor.shape)
    fields = _MAGIC, 0, _CPU, 0, len(shape), kind.type_code, kind.bits, kind.lanes, *shape
    return struct.pack(f"<QQiiiBBH{len(shape) + 1}q", *fields, as_array(tensor).nbytes)
