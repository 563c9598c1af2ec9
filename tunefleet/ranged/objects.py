"""Compiles a kernel for every size in its ranges, as part of a model or as a library."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler.build import build_reference
from tunefleet.compiler.libraries import link
from tunefleet.compiler.unscheduled import build_as_it_is, with_empty_sums
from tunefleet.core import model_files
from tunefleet.core.keys import content_key
from tunefleet.core.libraries import PACK_ENTRY
from tunefleet.core.model_plan import CompiledKernel
from tunefleet.core.ranged_functions import LIBRARY
from tunefleet.protocol.steps import RangedBuild, RangedLibraryBuild
from tunefleet.ranged import functions, lowering, on_gpu
from tunefleet.ranged.program import Program
from tunefleet.ranged.reading import read_program
from tunefleet.ranged.variants import Tuning, find_variants
from tunefleet.ranged.writers.every import written
from tunefleet.search.analysis.blocks import Unrecognised


def compile_ranged(request: RangedBuild) -> CompiledKernel:
    """The last buffer is the output. Any other outputs count as inputs that are kept."""
    function, target = tvm.ir.load_json(request.module_json)["main"], request.hardware.target
    count = len(function.params) - len(request.ranges)
    *inputs, output = function.params[:count]
    sizes, symbol = list(function.params[count:]), _symbol_for(request)
    try:
        program = read_program(function, sizes, request.ranges)
    except Unrecognised:
        built = build_as_it_is({symbol: with_empty_sums(function)}, target)
        return CompiledKernel(symbol=symbol, code=_object(built), kept=tuple(range(len(inputs))))
    tuning, kernel = _write(function, program, request)
    dropped = set(request.constants) - kernel.used
    kept = tuple(n for n in range(len(inputs)) if n not in dropped)
    parameters = [*(inputs[n] for n in kept), *kernel.packed.values(), output, *sizes]
    entry = tirx.PrimFunc(parameters, kernel.body, function.ret_type, function.attrs)
    code = _object(lowering.build_written({symbol: entry}, target))
    if not kernel.packed:
        return CompiledKernel(symbol=symbol, code=code, kept=kept)
    packer = functions.write_packer(program, tuning, list(kernel.packed))
    return CompiledKernel(
        symbol=symbol,
        code=code,
        kept=kept,
        constants=request.constants,
        packed=tuple(form.argument(number) for number, form in enumerate(kernel.packed)),
        # For this host, which may not be able to run the device's code.
        packer=link(lowering.build_written({PACK_ENTRY: packer}, "llvm"), None, hooked=False),
    )


def build_library(request: RangedLibraryBuild) -> dict[str, bytes]:
    """With the references for its check. Its `main` takes the sizes from its tensors' shapes."""
    files = {LIBRARY: (on_gpu.build_library if request.cuda else _for_a_cpu)(request)}
    references = (build_reference(each).content for each in request.references)
    return files | {model_files.reference_for(n): each for n, each in enumerate(references)}


def _for_a_cpu(request: RangedLibraryBuild) -> bytes:
    wanted, target = request.kernel, request.kernel.hardware.target
    function = tvm.ir.load_json(wanted.module_json)["main"]
    count = len(function.params) - len(wanted.ranges)
    buffers, sizes = list(function.params[:count]), list(function.params[count:])
    try:
        if not wanted.tuned:
            raise Unrecognised
        body = _write(function, read_program(function, sizes, wanted.ranges), wanted)[1].body
        build = lowering.build_written
    except Unrecognised:
        body = with_empty_sums(function).body
        body, build = (
            tirx.stmt_seq(*functions.range_checks(sizes, wanted.ranges), body),
            build_as_it_is,
        )
    entry = tirx.PrimFunc(buffers, body, function.ret_type, function.attrs)
    return link(build({"main": entry}, target), request.linker, hooked=False)


def _write(
    function: Any, program: Program, request: RangedBuild
) -> tuple[Tuning, functions.Kernel]:
    sizes = list(function.params)[len(function.params) - len(request.ranges) :]
    tuning = Tuning(function, sizes, request.hardware, request.constants, request.tuned)
    if request.writer:
        return tuning, written(request.writer, program, tuning, request.ranges)
    dispatch = functions.nearest([tuned.sizes for tuned in request.tuned])
    return tuning, functions.write_kernel(
        tuning, request.ranges, find_variants(program, tuning), dispatch
    )


def _symbol_for(request: RangedBuild) -> str:
    ranges, tuned = list(map(str, request.ranges)), list(map(asdict, request.tuned))
    return "kernel_" + content_key([request.module_json, ranges, tuned, request.constants])[:24]


def _object(built: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built.write_to_file(str(path := Path(folder, "code.o")))
        return path.read_bytes()
