"""The few kinds of TIR statement that a pipelined kernel is made of."""

from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tunefleet.compiler.ir import find_all, thread_loop

MOST_LANES = 4
"""TVM computes on wider vectors only for some types."""

Body = Callable[[Any], Any]


class Grid:
    """One kernel: its indices, and the memory that it has taken so far."""

    def __init__(self, shared_bytes: int) -> None:
        self.block, self.thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self._buffers: dict[str, Any] = {}
        self._shared = self.buffer("staged", shared_bytes, "uint8", "shared.dyn")

    def buffer(self, name: str, count: int, dtype: str, scope: str = "local") -> Any:
        """The same one for the same name."""
        new = tirx.decl_buffer((count,), dtype, name, scope=scope, layout=None)
        return self._buffers.setdefault(name, new)

    def shared_at(self, offset: Any) -> Any:
        return start(self._shared, offset)

    def nest(self, blocks: Any, threads: int, resident_blocks: int, body: list[Any]) -> Any:
        limit = "tirx.launch_bounds_min_blocks_per_sm", tirx.const(resident_blocks)
        kernel = tirx.SeqStmt([*map(tirx.AllocBuffer, self._buffers.values()), *body])
        each = thread_loop(self.thread, threads, "threadIdx.x", tirx.AttrStmt(0, *limit, kernel))
        # The compiler unrolls faster than it reads unrolled source.
        return thread_loop(self.block, blocks, "blockIdx.x", each, pragma_unroll_explicit=0)


def serial(extent: Any, body: Body) -> Any:
    return tirx.For(step := tirx.Var("step", "int32"), 0, extent, tirx.ForKind.SERIAL, body(step))


def unrolled(extent: int, body: Body) -> Any:
    return _short_loop(extent, body, tirx.ForKind.UNROLLED)


def in_vectors(count: int, body: Body, work: Any) -> Any:
    """One at a time, if TVM has no vectors for a type that the work loads or stores."""
    types = {str(load.source.dtype) for load in find_all(work, tvm.ir.TensorLoad)}
    types |= {str(store.buffer.dtype) for store in find_all(work, tirx.BufferStore)}
    is_awkward = any(name == "bool" or name.endswith("64") for name in types)
    lanes = 1 if is_awkward else min(count, MOST_LANES)
    return unrolled(
        count // lanes,
        lambda n: _short_loop(lanes, lambda lane: body(n * lanes + lane), tirx.ForKind.VECTORIZED),
    )


def filled(buffer: Any, value: float) -> Any:
    constant = tirx.const(value, str(buffer.dtype))
    return unrolled(int(buffer.shape[0]), lambda n: tirx.BufferStore(buffer, constant, [n]))


def when(condition: Any, body: Any) -> Any:
    return tirx.IfThenElse(condition, body, None)


def start(buffer: Any, index: Any = 0) -> Any:
    """After `address_of`, TVM would cut the buffer down to the elements that it saw."""
    return buffer.access_ptr("r", offset=index)


def call(name: str, *arguments: Any, source: str = "") -> Any:
    """Of a function in `products.cuh`. TVM prints each name's source once, before all kernels."""
    return tirx.Evaluate(cuda_func_call(f"tunefleet::{name}", *arguments, source_code=source))


def commit() -> Any:
    return call("commit", source=_header())


def _short_loop(extent: int, body: Body, kind: Any) -> Any:
    counter = tirx.Var("n", "int32")
    return tirx.For(counter, 0, extent, kind, body(counter)) if extent > 1 else body(tirx.const(0))


@cache
def _header() -> str:
    return resources.files(__package__).joinpath("products.cuh").read_text()
