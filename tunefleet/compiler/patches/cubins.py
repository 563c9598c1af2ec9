"""Exchanges CUDA source for its cubin, in the bytes that TVM links into a library.

Upstream, a host with no GPU stores CUDA source, which is then compiled at each load. The loader
also accepts a cubin in the same place.
"""

import io
import json
import os
import struct
from pathlib import Path

import tvm

from tunefleet.compiler.host_tensors import as_array

_IMPORTS_SYMBOL = "__tvm_ffi__library_bin"
_SIZE = struct.Struct("<Q")


def keep_sources() -> None:
    """Otherwise, on a host that has a GPU, TVM would compile the source itself."""
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"


def pack_imports(
    cubins: dict[bytes, bytes], module: tvm.runtime.Module, _: bool, __: str, folder: str
) -> str:
    """With `cubins` given, by their sources, this is `export_library`'s `fpack_imports`."""
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)
    data, assembly = Path(folder, "imports.bin"), Path(folder, "imports.s")
    content = as_array(packed)
    data.write_bytes(_with_cubins(content.tobytes(), cubins) if cubins else content.data)
    assembly.write_text(
        f".section .rodata\n.balign 64\n.globl {_IMPORTS_SYMBOL}\n{_IMPORTS_SYMBOL}:\n"
        f".incbin {json.dumps(str(data), ensure_ascii=False)}\n"
        '.section .note.GNU-stack,"",%progbits\n'
    )
    return str(assembly)


def _with_cubins(packed: bytes, cubins: dict[bytes, bytes]) -> bytes:
    """After its size come two arrays for the tree of imports, then each module's kind and bytes."""
    stream = io.BytesIO(packed)

    def read(item_size: int = 1) -> bytes:
        return stream.read(_SIZE.unpack(stream.read(_SIZE.size))[0] * item_size)

    stream.seek(_SIZE.size)
    read(_SIZE.size)
    read(_SIZE.size)
    parts = [packed[_SIZE.size : stream.tell()]]
    while stream.tell() < len(packed):
        parts.append(_sized(kind := read()))
        if kind != b"_lib":
            parts.append(_sized(_exchange(read(), cubins) if kind == b"cuda" else read()))
    return _sized(b"".join(parts))


def _exchange(saved: bytes, cubins: dict[bytes, bytes]) -> bytes:
    """A CUDA module is saved as its format, its table of kernels, and its code."""
    source = next(source for source in cubins if saved.endswith(_sized(source)))
    kernels = saved.removeprefix(_sized(b"cuda")).removesuffix(_sized(source))
    return _sized(b"cubin") + kernels + _sized(cubins[source])


def _sized(content: bytes) -> bytes:
    return _SIZE.pack(len(content)) + content
