"""Sums of four products of unsigned and signed bytes that never saturate, with VNNI or with AVX2.

Upstream, `dot_16x4_vnni` does not compile with the LLVM in TVM's own wheel. `dot_16x4_avx512` has
the same meaning, but takes two instructions, of which the first saturates. With `swaps` in the
trace, the first does all the work, and the second passes it on.
"""

from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.patches import llvm_imports
from tunefleet.compiler.patches.masked_vectors import Definition

STOCK_INTRINSIC = "dot_16x4_avx512"
VNNI_LANES, AVX2_LANES = 16, 8
_BYTES, _HALVES, _WORDS = "<64 x i8>", "<32 x i16>", "<16 x i32>"


def instruction(lanes: int) -> Definition:
    """Takes so many sums, and as many words of unsigned bytes and of signed ones."""
    name, words = f"tunefleet_byte_dot_{lanes}", f"<{lanes} x i32>"
    body = _with_vnni() if lanes == VNNI_LANES else _with_avx2()
    parameters = dict.fromkeys(("sums", "data", "weights"), words)
    return name, llvm_imports.function(name, words, parameters, f"{body} ret {words} %x")


def _with_vnni() -> str:
    return (
        f"%a = bitcast {_WORDS} %data to {_BYTES} %b = bitcast {_WORDS} %weights to {_BYTES} "
        f"%x = call {_WORDS} @llvm.x86.avx512.vpdpbusd.512"
        f"({_WORDS} %sums, {_BYTES} %a, {_BYTES} %b)"
    )


def _with_avx2() -> str:
    """The even bytes and the odd ones, each widened in place."""
    words, halves = "<8 x i32>", "<16 x i16>"
    multiply = f"call {words} @llvm.x86.avx2.pmadd.wd"
    return (
        f"%a = bitcast {words} %data to {halves} %b = bitcast {words} %weights to {halves} "
        f"%a0 = and {halves} %a, splat (i16 255) %a1 = lshr {halves} %a, splat (i16 8) "
        f"%up = shl {halves} %b, splat (i16 8) %b0 = ashr {halves} %up, splat (i16 8) "
        f"%b1 = ashr {halves} %b, splat (i16 8) "
        f"%even = {multiply}({halves} %a0, {halves} %b0) "
        f"%odd = {multiply}({halves} %a1, {halves} %b1) "
        f"%part = add {words} %sums, %even %x = add {words} %part, %odd"
    )


def swaps(lanes: int) -> list[str]:
    """For stock TVM, whose intrinsic has sixteen lanes."""
    finish = f"%bits = bitcast {_WORDS} %sums to {_HALVES} ret {_HALVES} %bits"
    sums = (
        f"%sums = call {_WORDS} @llvm.x86.avx512.vpdpbusd.512"
        f"({_WORDS} zeroinitializer, {_BYTES} %data, {_BYTES} %weights)"
    )
    first = llvm_imports.in_place_of(
        "llvm.x86.avx512.pmaddubs.w.512",
        _HALVES,
        {"data": _BYTES, "weights": _BYTES},
        f"{sums if lanes == VNNI_LANES else _in_two_parts()} {finish}",
    )
    second = llvm_imports.in_place_of(
        "llvm.x86.avx512.pmaddw.d.512",
        _WORDS,
        {"bits": _HALVES, "ones": _HALVES},
        f"%sums = bitcast {_HALVES} %bits to {_WORDS} ret {_WORDS} %sums",
    )
    return [first, second, *[instruction(lanes)[1]] * (lanes != VNNI_LANES)]


def _in_two_parts() -> str:
    def lanes(start: int, count: int) -> str:
        return f"<{count} x i32> <{', '.join(f'i32 {start + n}' for n in range(count))}>"

    part, name = "<8 x i32>", instruction(AVX2_LANES)[0]
    steps = [f"%{x}.w = bitcast {_BYTES} %{x} to {_WORDS}" for x in ("data", "weights")]
    for n in (0, AVX2_LANES):
        steps += [
            f"%{x}{n} = shufflevector {_WORDS} %{x}.w, {_WORDS} poison, {lanes(n, AVX2_LANES)}"
            for x in ("data", "weights")
        ]
        operands = f"{part} zeroinitializer, {part} %data{n}, {part} %weights{n}"
        steps.append(f"%sums{n} = call {part} @{name}({operands})")
    joined = f"%sums = shufflevector {part} %sums0, {part} %sums8, {lanes(0, VNNI_LANES)}"
    return " ".join([*steps, joined])


def accumulating(module: tvm.IRModule) -> tvm.IRModule:
    """Lets the instruction add to the sums itself, which no trace can say.

    In stock's form LLVM regroups the separate additions, and runs out of registers.
    """
    function = module["main"]
    if not isinstance(root := function.body, s_tir.SBlockRealize):
        return module
    imported = str(root.block.annotations.get(llvm_imports.PRAGMA, ""))
    lanes = next((n for n in (VNNI_LANES, AVX2_LANES) if swaps(n)[0] in imported), None)
    if lanes is None:
        return module
    body = tvm_ffi.structural_map(root, (s_tir.SBlock, partial(_without_temporaries, lanes)))
    changed = tvm.IRModule({"main": function.with_body(body)}, module.attrs)
    schedule = s_tir.Schedule(changed, seed=1, error_render_level="fast")
    llvm_imports.carry(schedule, [instruction(lanes)[1]])
    return schedule.mod


def _without_temporaries(lanes: int, block: Any) -> Any:
    matched = {str(each.buffer.dtype): each.buffer for each in block.match_buffers}
    if matched.keys() != {"uint8", "int8", "int32"}:
        return block
    data, weights, sums = (matched[dtype] for dtype in ("uint8", "int8", "int32"))
    words, stores = f"int32x{lanes}", []
    for first in range(0, VNNI_LANES, lanes):
        total = tirx.call_pure_extern(
            words,
            instruction(lanes)[0],
            sums.vload([first], words),
            tirx.Broadcast(tirx.reinterpret("int32", data.vload([0], "uint8x4")), lanes),
            tirx.reinterpret(words, weights.vload([first, 0], f"int8x{4 * lanes}")),
        )
        stores.append(tirx.BufferStore(sums, total, [tirx.Ramp(first, 1, lanes)]))
    regions, body = (block.iter_vars, block.reads, block.writes), tirx.stmt_seq(*stores)
    return s_tir.SBlock(*regions, block.name_hint, body, block.init, [], block.match_buffers)
