"""Tensor intrinsics that add two products to each of sixteen sums: `vdpbf16ps` and `vpmaddwd`.

Upstream, there are none, and a trace that names an unknown one does not replay. So a trace only
marks its block, and `tensorize_marked` follows the replay. Stock TVM ignores the mark, and compiles
the same sums without the instruction.
"""

from functools import cache
from typing import Any

import tvm
from tvm import s_tir

from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches import llvm_imports
from tunefleet.compiler.patches.masked_vectors import Definition

SUM_TYPES = {"bfloat16": "float32", "int16": "int32"}
"""By the operands' type."""

_LANES = 16
_START = """
@T.prim_func(s_tir=True)
def dot(
    A: T.Buffer((2,), "{dtype}", offset_factor=1),
    B: T.Buffer((16, 2), "{dtype}", offset_factor=1),
    C: T.Buffer((16,), "{sums}", offset_factor=1),
):
    with T.sblock("root"):
        T.reads(C[0:16], {0}, {1})
        T.writes(C[0:16])"""
_DESCRIPTION = """
        for lane, step in T.grid(16, 2):
            with T.sblock("update"):
                i, k = T.axis.remap("SR", [lane, step])
                C[i] = C[i] + T.Cast("{sums}", {2}) * T.Cast("{sums}", {3})
"""
_IMPLEMENTATION = """
        # TVM would keep a temporary bfloat16 buffer as float32, unless its address is taken.
        T.evaluate(A.data)
        T.evaluate(B.data)
        C[T.ramp(0, 1, 16)] = T.call_pure_extern(
            "{sums}x16",
            "{name}",
            C.vload([0], "{sums}x16"),
            T.reinterpret("int32x16", B.vload([0, 0], "{dtype}x32")),
            T.broadcast(T.reinterpret("int32", A.vload([0], "{dtype}x2")), 16),
        )
"""


def instruction(dtype: str, lanes: int = _LANES) -> Definition:
    """It takes the sums, and two vectors of pairs as words."""
    name, words = _mark_for(dtype) + f"_{lanes}" * (lanes != _LANES), f"<{lanes} x i32>"
    sums, body = (
        (f"<{lanes} x float>", _in_bfloat16()) if dtype == "bfloat16" else (words, _in_int16(lanes))
    )
    parameters = {"sums": sums, "vector": words, "broadcast": words}
    return name, llvm_imports.function(name, sums, parameters, f"{body} ret {sums} %new")


def _in_bfloat16() -> str:
    """TVM turns every bfloat16 into an integer, which LLVM's intrinsic would refuse."""
    sums, words, pairs = "<16 x float>", "<16 x i32>", "<32 x bfloat>"
    return (
        f"%a = bitcast {words} %vector to {pairs} %b = bitcast {words} %broadcast to {pairs} "
        f"%new = call {sums} @llvm.x86.avx512bf16.dpbf16ps.512"
        f"({sums} %sums, {pairs} %a, {pairs} %b)"
    )


def _in_int16(lanes: int) -> str:
    """LLVM knows this form for `vpmaddwd`, at whichever width the CPU has."""
    words, pairs, wide = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    steps = [
        f"%{x}.p = bitcast {words} %{x} to {pairs} %{x}.w = sext {pairs} %{x}.p to {wide}"
        for x in ("vector", "broadcast")
    ]
    steps.append(f"%products = mul nsw {wide} %vector.w, %broadcast.w")
    for n in range(2):
        picked = ", ".join(f"i32 {2 * lane + n}" for lane in range(lanes))
        steps.append(f"%p{n} = shufflevector {wide} %products, {wide} poison, {words} <{picked}>")
    # Without `freeze`, it regroups the additions, loses the form and runs out of registers.
    steps.append(f"%both = add {words} %p0, %p1 %pair = freeze {words} %both")
    steps.append(f"%total = add {words} %sums, %pair %new = freeze {words} %total")
    return " ".join(steps)


def mark(schedule: s_tir.Schedule, block: Any, dtype: str, vector_operand: int) -> None:
    """The block's last two loops are the lanes and the pair. The operand is 0 or 1."""
    schedule.annotate(block, _mark_for(dtype), vector_operand)


def tensorize_marked(module: tvm.IRModule) -> tvm.IRModule:
    marked = [
        (str(block.name_hint), dtype, int(block.annotations[_mark_for(dtype)]))
        for block in find_all(module["main"].body, s_tir.SBlock)
        for dtype in SUM_TYPES
        if _mark_for(dtype) in block.annotations
    ]
    if not marked:
        return module
    schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
    for name, dtype, vector_operand in marked:
        block = schedule.get_sblock(name)
        schedule.unannotate(block, _mark_for(dtype))
        schedule.tensorize(schedule.get_loops(block)[-2], _register(dtype, vector_operand))
    llvm_imports.carry(schedule, [instruction(dtype)[1] for _, dtype, _ in marked])
    return schedule.mod


def _mark_for(dtype: str) -> str:
    return f"tunefleet_{dtype}_dot"


@cache
def _register(dtype: str, vector_operand: int) -> str:
    """TVM matches the operands only in the order that they are written."""
    order, name = 1 if vector_operand else -1, _mark_for(dtype)
    parts = *["A[0:2]", "B[0:16, 0:2]"][::order], *["A[k]", "B[i, k]"][::order]
    sources = (
        (_START + body).format(*parts, dtype=dtype, sums=SUM_TYPES[dtype], name=name)
        for body in (_DESCRIPTION, _IMPLEMENTATION)
    )
    own_name = f"{name}{vector_operand}"
    s_tir.TensorIntrin.register(own_name, *map(tvm.script.from_source, sources), override=True)
    return own_name
