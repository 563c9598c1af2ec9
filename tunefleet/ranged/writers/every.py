"""Writes a kernel that has a writer."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tunefleet.compiler.patches import llvm_imports
from tunefleet.protocol.steps import RangedBuild
from tunefleet.ranged import functions
from tunefleet.ranged.evaluation import Evaluator
from tunefleet.ranged.program import Program
from tunefleet.ranged.writers.attention import write_attention
from tunefleet.ranged.writers.few_bits import write_few_bits

_WRITERS = {"attention": write_attention, "few_bits": write_few_bits}


def written(function: Any, program: Program, sizes: Sequence[Any], request: RangedBuild) -> Any:
    """A function with the same parameters and the same result."""
    assert request.writer
    code, given = functions.begin(program, function, sizes)
    # What a writer does not store is computed where it is read.
    values = Evaluator(code, {block.output: block for block in program.blocks} | given)
    _WRITERS[request.writer](values, program, dict(function.attrs), request.hardware)
    body = tirx.stmt_seq(*functions.range_checks(sizes, request.ranges), *code.scopes[0].statements)
    return tirx.PrimFunc(
        function.params, llvm_imports.around(body, code.imports), function.ret_type, function.attrs
    )
