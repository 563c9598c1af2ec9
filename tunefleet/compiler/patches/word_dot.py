"""Tensor intrinsics that add a word's products to each of sixteen sums: `vdpbf16ps`, `vpmaddwd`
and Arm's `sdot` and `udot`.

Upstream, there are none, and a trace that names an unknown one does not replay. So a trace only
marks its block, and `tensorize_marked` follows the replay. Stock TVM ignores the mark, and compiles
the same sums without the instruction.
"""

from functools import cache
from typing import Any

import tvm
from tvm import s_tir

from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches import llvm_imports, neon_dot
from tunefleet.compiler.patches.masked_vectors import Definition
from tunefleet.core.dtypes import IN_A_WORD

SUM_TYPES = {"bfloat16": "float32", "int16": "int32"}
"""By the operands' type."""
_OF_BYTES = tuple(f"{a}_{b}" for a in ("int8", "uint8") for b in ("int8", "uint8"))
"""On Arm, a kind has the type of the broadcast operand and that of the vector."""

_LANES = 16
_START = """
@T.prim_func(s_tir=True)
def dot(
    A: T.Buffer(({n},), "{a}", offset_factor=1),
    B: T.Buffer((16, {n}), "{b}", offset_factor=1),
    C: T.Buffer((16,), "{sums}", offset_factor=1),
):
    with T.sblock("root"):
        T.reads(C[0:16], {0}, {1})
        T.writes(C[0:16])"""
_DESCRIPTION = """
        for lane, step in T.grid(16, {n}):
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
            T.reinterpret("int32x16", B.vload([0, 0], "{b}x{all}")),
            T.broadcast(T.reinterpret("int32", A.vload([0], "{a}x{n}")), 16),
        )
"""


def instruction(kind: str, lanes: int = _LANES) -> Definition:
    """It takes the sums, and two vectors of words."""
    name, words = _mark_for(kind) + f"_{lanes}" * (lanes != _LANES), f"<{lanes} x i32>"
    if kind in _OF_BYTES:
        broadcast, vector = kind.split("_")
        sums, body = words, neon_dot.body(vector, broadcast, lanes)
    elif kind == "bfloat16":
        sums, body = f"<{lanes} x float>", _in_bfloat16()
    else:
        sums, body = words, _in_int16(lanes)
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


def mark(schedule: s_tir.Schedule, block: Any, kind: str, vector_operand: int) -> None:
    """The block's last two loops are the lanes and the word. The operand is 0 or 1."""
    schedule.annotate(block, _mark_for(kind), vector_operand)


def tensorize_marked(module: tvm.IRModule) -> tvm.IRModule:
    marked = [
        (str(block.name_hint), kind, int(block.annotations[_mark_for(kind)]))
        for block in find_all(module["main"].body, s_tir.SBlock)
        for kind in (*SUM_TYPES, *_OF_BYTES)
        if _mark_for(kind) in block.annotations
    ]
    if not marked:
        return module
    schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
    for name, kind, vector_operand in marked:
        block = schedule.get_sblock(name)
        schedule.unannotate(block, _mark_for(kind))
        schedule.tensorize(schedule.get_loops(block)[-2], _register(kind, vector_operand))
    llvm_imports.carry(schedule, [instruction(kind)[1] for _, kind, _ in marked])
    return schedule.mod


def _mark_for(kind: str) -> str:
    return f"tunefleet_{kind}_dot"


@cache
def _register(kind: str, vector_operand: int) -> str:
    """TVM matches the operands only in the order that they are written."""
    order, name = 1 if vector_operand else -1, _mark_for(kind)
    a, b = kind.split("_") if kind in _OF_BYTES else (kind, kind)
    n, sums = IN_A_WORD[a], SUM_TYPES.get(kind, "int32")
    parts = *[f"A[0:{n}]", f"B[0:16, 0:{n}]"][::order], *["A[k]", "B[i, k]"][::order]
    sources = (
        (_START + body).format(*parts, a=a, b=b, n=n, all=_LANES * n, sums=sums, name=name)
        for body in (_DESCRIPTION, _IMPLEMENTATION)
    )
    own_name = f"{name}{vector_operand}"
    s_tir.TensorIntrin.register(own_name, *map(tvm.script.from_source, sources), override=True)
    return own_name
