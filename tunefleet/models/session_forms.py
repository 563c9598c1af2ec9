"""The files that hold a model for a session."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import tvm
from pydantic import TypeAdapter

from tunefleet.compiler.patches.loop_vectors import has_open_loops
from tunefleet.compiler.unscheduled import build_as_it_is, with_empty_sums
from tunefleet.core import model_files
from tunefleet.core.model_plan import CompiledKernel, Landmark
from tunefleet.core.model_program import (
    Block,
    Call,
    Program,
    Step,
    StoredTensor,
    blocks_of,
    steps_in,
)
from tunefleet.core.profiles import Listing
from tunefleet.core.tensors import Array
from tunefleet.models.packed_weights import Packer
from tunefleet.models.resolution import Resolved
from tunefleet.models.weights import WeightsFile
from tunefleet.protocol.steps import ModelBuild
from tunefleet.session_library.linking import link_session


def with_weights_placed(
    resolved: Resolved, compiled: Mapping[str, CompiledKernel], packer: Packer, weights: WeightsFile
) -> Program:
    """Its calls take what the compiled kernels take, and its offsets are in this file."""
    program, constants = resolved.program, dict(resolved.constants)
    tensors = [x.model_copy(update={"offset": None}) for x in program.tensors]

    def new_constant(array: Array) -> int:
        tensors.append(StoredTensor(shape=array.shape, dtype=str(array.dtype)))
        constants[len(tensors) - 1] = array
        return len(tensors) - 1

    def changed(step: Step) -> Step:
        if inner := blocks_of(step):
            return step.model_copy(update={"blocks": tuple(map(visit, inner))})
        if not isinstance(step, Call) or (kernel := compiled.get(step.use.function)) is None:
            return step
        shapes = step.use.shapes
        given = [
            constants[step.inputs[n]].reshape([*map(program.usual, shapes[n])])
            for n in kernel.constants
        ]
        packed = packer.packed(kernel, given)
        inputs = *(step.inputs[n] for n in kernel.kept), *map(new_constant, packed)
        shapes = *(shapes[n] for n in kernel.kept), *(x.shape for x in packed), shapes[-1]
        use = step.use.model_copy(update={"shapes": shapes})
        return step.model_copy(update={"inputs": inputs, "use": use})

    def visit(block: Block) -> Block:
        block = block.model_copy(update={"steps": tuple(map(changed, block.steps))})
        read = (x for step in block.steps for x in getattr(step, "inputs", ()))
        for x in (*read, *block.results):
            if x in constants and tensors[x].offset is None:
                tensors[x] = tensors[x].model_copy(update={"offset": weights.place(constants[x])})
        return block

    main = visit(program.main)
    return program.model_copy(update={"main": main, "tensors": tuple(tensors)})


def link_library(
    program: Program, weights: WeightsFile, objects: Sequence[Path], request: ModelBuild
) -> None:
    """Also lists its landmarks and calls. A kernel that was not compiled is built as it is."""
    path = request.choice.weights.with_name(model_files.SESSION_LIBRARY)
    called = {step.use.function for step in steps_in(program.main) if isinstance(step, Call)}
    symbols = {name: kernel.symbol for name, kernel in request.compiled.items()}
    rest = {
        name: with_empty_sums(tvm.ir.load_json(program.functions[name].module_json)["main"])
        for name in sorted(called - symbols.keys())
    }
    # Apart, so that LLVM still vectorises those of fixed sizes.
    for is_open in (False, True):
        if alike := {name: f for name, f in rest.items() if has_open_loops(f) == is_open}:
            objects = [*objects, path.with_name(f"rest{int(is_open)}.o")]
            build_as_it_is(alike, request.target).write_to_file(str(objects[-1]))
    symbols |= {name: name for name in rest}
    _, landmarks, calls = link_session(
        program,
        symbols,
        (weights.size, weights.stamp),
        objects,
        request.target,
        request.linker,
        path,
    )
    path.with_name(model_files.LANDMARKS).write_bytes(
        TypeAdapter(list[Landmark]).dump_json(landmarks)
    )
    listing = Listing(calls=calls, functions={name: program.functions[name] for name in called})
    path.with_name(model_files.LISTING).write_bytes(listing.model_dump_json().encode())
