"""A tensor intrinsic for `vdpbf16ps`, which adds two products of bfloat16 to each of sixteen sums.

Upstream, there is none, and a trace that names an unknown one does not replay. So a trace only
marks its block, and `tensorize_marked` follows the replay. Stock TVM ignores the mark, and compiles
the same sums without the instruction.
"""

from functools import cache
from typing import Any

import tvm
from tvm import s_tir

from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches import llvm_imports

_MARK = "tunefleet_bfloat16_dot"
_SUMS, _WORDS, _PAIRS = "<16 x float>", "<16 x i32>", "<32 x bfloat>"
# TVM turns every bfloat16 into an integer, which LLVM's intrinsic would refuse.
_DEFINITION = llvm_imports.function(
    _MARK,
    _SUMS,
    {"sums": _SUMS, "vector": _WORDS, "broadcast": _WORDS},
    f"%a = bitcast {_WORDS} %vector to {_PAIRS} %b = bitcast {_WORDS} %broadcast to {_PAIRS} "
    f"%new = call {_SUMS} @llvm.x86.avx512bf16.dpbf16ps.512"
    f"({_SUMS} %sums, {_PAIRS} %a, {_PAIRS} %b) ret {_SUMS} %new",
)
INSTRUCTION = _MARK, _DEFINITION
"""Its name and its definition. It takes the sums, and two vectors of pairs as words."""
_START = """
@T.prim_func(s_tir=True)
def dot(
    A: T.Buffer((2,), "bfloat16", offset_factor=1),
    B: T.Buffer((16, 2), "bfloat16", offset_factor=1),
    C: T.Buffer((16,), "float32", offset_factor=1),
):
    with T.sblock("root"):
        T.reads(C[0:16], {}, {})
        T.writes(C[0:16])"""
_DESCRIPTION = """
        for lane, step in T.grid(16, 2):
            with T.sblock("update"):
                i, k = T.axis.remap("SR", [lane, step])
                C[i] = C[i] + T.Cast("float32", {}) * T.Cast("float32", {})
"""
_IMPLEMENTATION = f"""
        # TVM would keep a temporary bfloat16 buffer as float32, unless its address is taken.
        T.evaluate(A.data)
        T.evaluate(B.data)
        C[T.ramp(0, 1, 16)] = T.call_pure_extern(
            "float32x16",
            "{_MARK}",
            C.vload([0], "float32x16"),
            T.reinterpret("int32x16", B.vload([0, 0], "bfloat16x32")),
            T.broadcast(T.reinterpret("int32", A.vload([0], "bfloat16x2")), 16),
        )
"""


def mark(schedule: s_tir.Schedule, block: Any, vector_operand: int) -> None:
    """The block's last two loops are the lanes and the pair. The operand is 0 or 1."""
    schedule.annotate(block, _MARK, vector_operand)


def tensorize_marked(module: tvm.IRModule) -> tvm.IRModule:
    blocks = find_all(module["main"].body, s_tir.SBlock)
    marked = {str(b.name_hint): int(b.annotations[_MARK]) for b in blocks if _MARK in b.annotations}
    if not marked:
        return module
    schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
    for name, vector_operand in marked.items():
        block = schedule.get_sblock(name)
        schedule.unannotate(block, _MARK)
        schedule.tensorize(schedule.get_loops(block)[-2], _register(vector_operand))
    llvm_imports.carry(schedule, [_DEFINITION])
    return schedule.mod


@cache
def _register(vector_operand: int) -> str:
    """TVM matches the operands only in the order that they are written."""
    order = 1 if vector_operand else -1
    start = _START.format(*["A[0:2]", "B[0:16, 0:2]"][::order])
    bodies = _DESCRIPTION.format(*["A[k]", "B[i, k]"][::order]), _IMPLEMENTATION
    name = f"{_MARK}{vector_operand}"
    functions = (tvm.script.from_source(start + body) for body in bodies)
    s_tir.TensorIntrin.register(name, *functions, override=True)
    return name
