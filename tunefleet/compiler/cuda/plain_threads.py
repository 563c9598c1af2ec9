"""Gives threads to a function that no rule schedules, such as a scan or a scatter."""

import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.independence import has_independent_turns
from tunefleet.compiler.ir import find_all, in_a_root_block, substituted, thread_loop, with_buffers

_THREADS = 128


def with_threads(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each statement is a kernel, with a thread for each turn of its independent outer loops."""
    root = in_a_root_block(function).body
    body = root.block.body
    kernels = [
        each if isinstance(each, tirx.AllocBuffer) else _kernel(each)
        for each in (body.seq if isinstance(body, tirx.SeqStmt) else [body])
    ]
    body = tirx.SeqStmt(kernels) if len(kernels) > 1 else kernels[0]
    block = with_buffers(root.block, root.block.alloc_buffers, body)
    return function.with_body(s_tir.SBlockRealize([], root.predicate, block))


def _kernel(body: Any) -> Any:
    nest = list[Any]()
    while isinstance(body, tirx.For) and _is_plain(body, nest):
        nest.append(body)
        body = body.body
    shared = [loop for loop in nest if has_independent_turns(loop)]
    for loop in reversed([loop for loop in nest if loop not in set(shared)]):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    one, threads = tirx.const(1, "int64"), tirx.const(_THREADS, "int64")
    rest = turn = block * threads + thread
    count, values = math.prod((loop.extent.astype("int64") for loop in shared), start=one), {}
    for loop in reversed(shared):
        extent = tirx.max(loop.extent.astype("int64"), one)
        values[loop.loop_var] = (loop.min + rest % extent).astype(str(loop.loop_var.ty.dtype))
        rest = rest // extent
    body = tirx.IfThenElse(turn < count, substituted(body, values), None)
    blocks = tirx.max((count + threads - one) // threads, one)
    each = thread_loop(thread, threads, "threadIdx.x", body)
    return thread_loop(block, blocks, "blockIdx.x", each)


def _is_plain(loop: Any, around: list[Any]) -> bool:
    """The host must be able to work out its bounds."""
    bounds, turns = (loop.min, loop.extent), {each.loop_var for each in around}
    return not any(
        find_all(bound, tvm.ir.TensorLoad) or turns & {*find_all(bound, tirx.Var)}
        for bound in bounds
    )
