"""Moves the work that depends only on constant parameters into a function of its own."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all
from tunefleet.core.libraries import PACK_ENTRY, PACKED_ENTRY
from tunefleet.core.signatures import Argument

SMALLEST_PACKED_BYTES = 1024


def split_off_packing(
    module: tvm.IRModule, constants: Sequence[int], on_gpu: bool = False
) -> tuple[tvm.IRModule, tuple[Argument, ...]]:
    """Add `pack(*constants, *packed)` and `main_packed(*parameters, *packed)` beside `main`.

    Returns the packed tensors too. If there are none, the module is returned as it is.
    """
    function = module["main"]
    root = function.body.block if isinstance(function.body, s_tir.SBlockRealize) else None
    if root is None or not isinstance(root.body, tirx.SeqStmt):
        return module, ()
    nests = list(root.body.seq)
    writers = Counter(buffer for nest in nests for buffer in _written(nest))
    fixed = [function.params[position] for position in constants]
    known, temporary = set(fixed), set(root.alloc_buffers)
    ahead, at_each_call = [], []
    for nest in nests:
        written = _written(nest)
        is_private = bool(written) and all(b in temporary and writers[b] == 1 for b in written)
        if is_private and all(map(_is_on_the_heap, written)) and read_by(nest) <= known | written:
            known |= written
            ahead.append(nest)
        else:
            at_each_call.append(nest)
    still_read = {buffer for nest in at_each_call for buffer in read_by(nest)}
    packed = [buffer for buffer in root.alloc_buffers if buffer in known & still_read]
    if not packed:
        return module, ()

    def entry(name: str, parameters: Sequence[Any], body: list[Any]) -> tirx.PrimFunc:
        used = {buffer for nest in body for buffer in _written(nest)} - set(packed)
        own = [buffer for buffer in root.alloc_buffers if buffer in used]
        return write(name, [*parameters, *packed], body, own, root.annotations)

    def write(
        name: str, parameters: Sequence[Any], body: list[Any], own: list[Any], annotations: Any
    ) -> tirx.PrimFunc:
        statement = tirx.SeqStmt(body) if len(body) > 1 else body[0]
        block = s_tir.SBlock([], [], [], root.name_hint, statement, None, own, [], annotations)
        realized = s_tir.SBlockRealize([], function.body.predicate, block)
        made = tirx.PrimFunc(parameters, realized, function.ret_type, function.attrs)
        return s_tir.renew_defs(made.with_attr("global_symbol", name))

    # `main` calls the other two. Compiling their loops again would double the build's time.
    calls = [
        tirx.Evaluate(tirx.call_cpacked(name, *parameters, *packed))
        for name, parameters in ((PACK_ENTRY, fixed), (PACKED_ENTRY, function.params))
    ]
    main = write("main", function.params, calls, packed, {})
    if on_gpu or any(str(tensor.dtype) == "bfloat16" for tensor in (*function.params, *packed)):
        # In such a call, TVM would label those tensors float32, or put them on the CPU.
        main = s_tir.renew_defs(function.with_attr("global_symbol", "main"))
    functions = {
        "main": main.with_attr("tirx.is_entry_func", True),
        PACK_ENTRY: entry(PACK_ENTRY, fixed, ahead),
        PACKED_ENTRY: entry(PACKED_ENTRY, function.params, at_each_call),
    }
    return tvm.IRModule(functions), tuple(
        Argument(
            name=f"packed{n}", shape=tuple(map(int, b.shape)), dtype=str(b.dtype), role="input"
        )
        for n, b in enumerate(packed)
    )


def _is_on_the_heap(buffer: Any) -> bool:
    """`main` would have a smaller one on its stack, less aligned than a parameter must be."""
    return bool(math.prod(map(int, buffer.shape)) * buffer.dtype.bits // 8 >= SMALLEST_PACKED_BYTES)


def _written(nest: Any) -> set[Any]:
    declared = (region.source for block in find_all(nest, s_tir.SBlock) for region in block.writes)
    return {*declared, *(store.buffer for store in find_all(nest, tirx.BufferStore))}


def read_by(nest: Any) -> set[Any]:
    declared = (region.source for block in find_all(nest, s_tir.SBlock) for region in block.reads)
    return {*declared, *(load.source for load in find_all(nest, tvm.ir.TensorLoad))}
