"""Small helpers for reading TIR."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx


def find_all(root: Any, *node_types: type) -> list[Any]:
    """The nodes of the given types under `root`, children before their parents."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (node_types, found.append), order="post")
    return found


def substituted(root: Any, values: Mapping[Any, Any]) -> Any:
    """With these values in place of their variables."""
    return tvm_ffi.structural_map(root, (tirx.Var, lambda each: values.get(each, each)))


def rewritten(module: tvm.IRModule, node_type: type, change: Callable[[Any], Any]) -> tvm.IRModule:
    """With each node of that type in `main` replaced by what `change` gives for it."""
    function = module["main"]
    body = tvm_ffi.structural_map(function.body, (node_type, change))
    return tvm.IRModule({"main": function.with_body(body)}, module.attrs)


def with_buffers(block: Any, buffers: Sequence[Any], body: Any) -> Any:
    """The block, with these in place of its own."""
    parts = block.iter_vars, block.reads, block.writes, block.name_hint, body, block.init
    return s_tir.SBlock(*parts, buffers, block.match_buffers, block.annotations)


def in_a_root_block(function: tirx.PrimFunc) -> tirx.PrimFunc:
    if isinstance(function.body, s_tir.SBlockRealize):
        return function
    root = s_tir.SBlock([], [], [], "root", function.body)
    return function.with_body(s_tir.SBlockRealize([], True, root))


def thread_loop(counter: Any, extent: Any, tag: str, body: Any, **annotations: int) -> Any:
    """`tag` is such as `threadIdx.x`."""
    dtype, kind = str(counter.ty.dtype), tirx.ForKind.THREAD_BINDING
    threads = tirx.IterVar(None, tirx.Var(tag, dtype), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(counter, tirx.const(0, dtype), extent, kind, body, threads, annotations)


def block_names(module: tvm.IRModule) -> list[str]:
    return [str(block.name_hint) for block in find_all(module["main"].body, s_tir.SBlock)]


def called_operations(root: Any) -> set[str]:
    """Names such as `tirx.exp`. A call of anything but an operation shows as `function`."""
    calls = find_all(root, tvm.ir.Call)
    return {str(call.op.name) if isinstance(call.op, tvm.ir.Op) else "function" for call in calls}


@lru_cache(maxsize=64)
def load_module(module_json: str) -> tvm.IRModule:
    """Parse a stored workload. The cache's reference stops schedules changing it in place."""
    return tvm.ir.load_json(module_json)
