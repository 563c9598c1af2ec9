"""Starts CUDA in a runner, and makes the few calls that TVM does not offer."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import tvm
import tvm_ffi

from tunefleet.compiler.patches.runtime_only import load_cuda_support
from tunefleet.host import gpus

_L2_BYTES_ATTRIBUTE = 38
_RELAXED_CAPTURE = 2
_FLUSHED_L2_SIZES = 3
"""Its replacement is not strictly by age, so one size would leave some lines."""


class CudaError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Graph:
    handle: ctypes.c_void_p
    runs: int


class Runtime:
    """Everything goes to the default stream, as TVM's kernels do."""

    def __init__(self) -> None:
        if not gpus.has_driver():
            raise CudaError("NVIDIA's driver does not load")
        self._library = gpus.load_runtime()
        self._library.cudaGetErrorString.restype = ctypes.c_char_p
        load_cuda_support()
        self.device = tvm.cuda(0)
        self.pinned_memory = tvm_ffi.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0)
        self._call("cudaSetDevice", 0)
        self._start, self._end = ctypes.c_void_p(), ctypes.c_void_p()
        for event in (self._start, self._end):
            self._call("cudaEventCreate", ctypes.byref(event))

    def time(self, work: Callable[[], object]) -> float:
        """By the GPU's own clock. It waits for the work, so a kernel's fault is raised here."""
        self._call("cudaEventRecord", self._start, None)
        work()
        self._call("cudaEventRecord", self._end, None)
        self._call("cudaEventSynchronize", self._end)
        elapsed_ms = ctypes.c_float()
        self._call("cudaEventElapsedTime", ctypes.byref(elapsed_ms), self._start, self._end)
        return max(elapsed_ms.value / 1e3, 1e-9)

    def capture(self, launch: Callable[[], object], runs: int) -> Graph:
        recorded, handle = ctypes.c_void_p(), ctypes.c_void_p()
        with tvm_ffi.use_raw_stream(self.device, self._capturing_stream.value):
            self._call("cudaStreamBeginCapture", self._capturing_stream, _RELAXED_CAPTURE)
            for _ in range(runs):
                launch()
            self._call("cudaStreamEndCapture", self._capturing_stream, ctypes.byref(recorded))
        self._call("cudaGraphInstantiate", ctypes.byref(handle), recorded, ctypes.c_ulonglong(0))
        self._call("cudaGraphDestroy", recorded)
        weakref.finalize(graph := Graph(handle, runs), self._library.cudaGraphExecDestroy, handle)
        return graph

    def mean_time(self, graph: Graph, replays: int) -> float:
        """An untimed replay goes first, so that the GPU is busy when the clock starts."""

        def replay(count: int) -> None:
            for _ in range(count):
                self._call("cudaGraphLaunch", graph.handle, None)

        replay(1)
        return self.time(lambda: replay(replays)) / (replays * graph.runs)

    def fill(self, tensor: tvm.runtime.Tensor, byte: int) -> None:
        """A tensor of bytes."""
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.shape[0])
        self._call("cudaMemsetAsync", address, byte, size, None)

    def flush_l2(self) -> None:
        """It does not wait, so the next kernel's launch is hidden behind it."""
        self.fill(self._filler, 0)

    @cached_property
    def _filler(self) -> tvm.runtime.Tensor:
        size = ctypes.c_int()
        self._call("cudaDeviceGetAttribute", ctypes.byref(size), _L2_BYTES_ATTRIBUTE, 0)
        return tvm.runtime.empty((_FLUSHED_L2_SIZES * size.value,), "uint8", self.device)

    @cached_property
    def _capturing_stream(self) -> ctypes.c_void_p:
        self._call("cudaStreamCreate", ctypes.byref(stream := ctypes.c_void_p()))
        return stream

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CudaError(self._library.cudaGetErrorString(status).decode())


@cache
def runtime() -> Runtime:
    """Never in a process that will fork."""
    return Runtime()
