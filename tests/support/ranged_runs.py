"""Runs a kernel that serves a range of sizes, on tensors that end where memory does."""

import ctypes
import mmap
import subprocess

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all
from tunefleet.compiler.signatures import bind_variables
from tunefleet.core import tensors
from tunefleet.core.libraries import PACK_ENTRY

GUARD = 0xFF
"""As a float it is a NaN, so a result shows it if it was read."""
_ALIGNMENT, _NO_ACCESS = 64, 0


class Guarded:
    """A tensor between guard bytes, and those between pages that may not be touched."""

    def __init__(self, values, at_the_end):
        page = mmap.PAGESIZE
        size = -(-values.nbytes // _ALIGNMENT) * _ALIGNMENT
        room = (size // page + 1) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), "uint8")
        for offset in (0, page + room):
            address = ctypes.c_void_p(memory.ctypes.data + offset)
            assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), _NO_ACCESS)
        inside, start = memory[page : page + room], (room - size) * at_the_end
        inside[:] = GUARD
        self._guards = inside[:start], inside[start + values.nbytes :]
        self.array = inside[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        self.array[...] = values
        is_plain = values.size and values.dtype.name != "bfloat16"
        self.tensor = tvm_ffi.from_dlpack(self.array) if is_plain else tvm.runtime.tensor(values)
        self._is_shared = is_plain

    def result(self):
        assert all((guard == GUARD).all() for guard in self._guards)
        return self.array if self._is_shared else as_array(self.tensor)


def as_array(tensor):
    return tvm.runtime.tensor(tensor).numpy() if not hasattr(tensor, "numpy") else tensor.numpy()


def load_kernel(kernel, folder):
    """Its entry, and its packer's if it has one."""
    (code := folder / f"{kernel.symbol}.o").write_bytes(kernel.code)
    subprocess.run(["cc", "-shared", "-o", library := code.with_suffix(".so"), code], check=True)
    entry, packer = tvm.runtime.load_module(str(library))[kernel.symbol], None
    if kernel.packed:
        (path := folder / f"{kernel.symbol}_pack.so").write_bytes(kernel.packer)
        packer = tvm.runtime.load_module(str(path))[PACK_ENTRY]
    return entry, packer


def at_sizes(function, sizes):
    variables = function.params[len(function.params) - len(sizes) :]
    return bind_variables(function, dict(zip(variables, map(int, sizes), strict=True)))


def random_arguments(function, sizes, constants):
    """The constants are the same at every size."""
    arrays = []
    # Without its body, which may divide by a size of 0.
    bare = tirx.PrimFunc(function.params, tirx.Evaluate(0))
    for n, buffer in enumerate(at_sizes(bare, sizes).params):
        rng = np.random.default_rng([n] if n in constants else [n, *sizes])
        shape = [int(tvm.sym.Analyzer().simplify(size)) for size in buffer.shape]
        dtype = str(buffer.dtype)
        values = rng.uniform(-1, 1, shape) if "float" in dtype else rng.integers(-128, 128, shape)
        arrays.append(np.asarray(values > 0 if dtype == "bool" else values))
        arrays[-1] = arrays[-1].astype(tensors.numpy_type(dtype))
    return arrays


def plain_build(function):
    """As TVM compiles it, but for starting each sum before its loops."""
    schedule = s_tir.Schedule(tvm.IRModule({"main": function}))
    for block in find_all(function.body, s_tir.SBlock):
        if block.init is not None:
            handle = schedule.get_sblock(block.name_hint)
            schedule.decompose_reduction(handle, schedule.get_loops(handle)[0])
    return tirx.build(schedule.mod, "llvm")["main"]
