"""Links libraries that hold a cubin, so that loading one needs no compiler.

On a host with no GPU, TVM stores CUDA source, which it would compile at each load. Its loader also
accepts a cubin in the same place, so the one is exchanged for the other as the library is linked.
"""

import io
import json
import os
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from tunefleet.compiler.cuda import limits
from tunefleet.compiler.cuda.compilers import Usage, compile_cubin
from tunefleet.compiler.libraries import link
from tunefleet.steps import CudaBuild

_IMPORTS_SYMBOL = "__tvm_ffi__library_bin"
_SIZE = struct.Struct("<Q")


def build_library(
    lower: Callable[[], Any],
    target: dict[str, Any],
    cuda: CudaBuild,
    linker: str | None,
    may_spill: bool = True,
) -> bytes:
    """`lower` calls TVM's build. Raises `OverLimit`."""
    # Otherwise, on a host that has a GPU, TVM would compile the source itself.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    launches: list[limits.Launch] = []
    with tvm.transform.PassContext(instruments=[limits.LaunchReader(launches)]):
        built = lower()
    for launch in launches:
        limits.check_launch(launch, target)
    module = built if isinstance(built, tvm.runtime.Module) else built.mod
    cubins, usage = {}, dict[str, Usage]()
    for source in _sources(module):
        cubin = compile_cubin(source, target["arch"], cuda.compiler)
        cubins[source.encode()] = cubin.content
        usage |= cubin.usage
    for launch in launches:
        limits.check_shared_memory(launch, usage[launch.kernel], cuda.shared_bytes)
        if not may_spill:
            limits.check_spills(usage[launch.kernel])
    return link(module, linker, fpack_imports=partial(_pack_imports, cubins))


def _sources(module: tvm.runtime.Module) -> Iterator[str]:
    if module.kind == "cuda":
        yield str(module.inspect_source("cuda"))
    for imported in module.imports:
        yield from _sources(imported)


def _pack_imports(
    cubins: dict[bytes, bytes], module: tvm.runtime.Module, _: bool, __: str, folder: str
) -> str:
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    data, assembly = Path(folder, "imports.bin"), Path(folder, "imports.s")
    data.write_bytes(_with_cubins(packed, cubins))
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
