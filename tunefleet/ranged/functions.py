"""Writes whole functions: the kernel, which chooses a variant by size, and its packer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler.patches import llvm_imports
from tunefleet.core.ranges import SizeRange
from tunefleet.core.signatures import Argument
from tunefleet.ranged import boxes
from tunefleet.ranged.code import Code, Value
from tunefleet.ranged.evaluation import Evaluator, Source
from tunefleet.ranged.indices import Atom, Index, product_of
from tunefleet.ranged.memory import Stored, dense, temporary, view
from tunefleet.ranged.planning import Planner
from tunefleet.ranged.program import Block, Program, Tensor
from tunefleet.ranged.rows import copy_of, write_elements, write_rows
from tunefleet.ranged.stages import Rows, Strips, Variant
from tunefleet.ranged.strips import StripCopy, clear_last_strip
from tunefleet.ranged.tiles import write_tiles
from tunefleet.ranged.variants import Tuning, Variants, fixed_blocks

Dispatch = Callable[[Code, Sequence[Atom], Sequence[int]], Iterator[int]]
"""Given the sizes and the variants' numbers, gives each number in the branch that it is to run."""


@dataclass(frozen=True)
class Packed:
    """A constant in strips, or as it is."""

    tensor: Tensor
    strips: Strips | None

    @property
    def copy(self) -> StripCopy | None:
        whole = boxes.whole(self.tensor.shape)
        return StripCopy(self.tensor, self.strips, whole) if self.strips else None

    def argument(self, number: int) -> Argument:
        layout = self.copy or self.tensor
        shape = tuple(size.high for size in layout.shape)
        return Argument(name=f"packed{number}", shape=shape, dtype=layout.dtype, role="input")

    def declare(self, code: Code, number: int) -> tuple[Any, Stored]:
        argument, copy = self.argument(number), self.copy
        parameter = tirx.decl_buffer(argument.shape, argument.dtype, argument.name, layout=None)
        stored = view(
            code, parameter, [*map(Index.of, argument.shape)], copy.place if copy else None
        )
        stored.is_padded = bool(copy and copy.is_padded)
        return parameter, stored


@dataclass(frozen=True)
class Kernel:
    body: Any
    used: frozenset[int]
    """The positions of the function's buffers that it reads or writes."""
    packed: dict[Packed, Any]
    """With a new parameter for each."""


def begin(program: Program, tuning: Tuning) -> tuple[Code, dict[Tensor, Stored]]:
    """A kernel's first statements, which name its sizes and its tensors."""
    code = Code(tuning.hardware.multiplies_bfloat16)
    for size, variable in zip(program.sizes, tuning.sizes, strict=True):
        code.name(Value(variable, str(variable.ty.dtype)).cast("int64"), size.name)
    return code, {
        t: view(code, tuning.function.params[n], t.shape) for n, t in program.parameters.items()
    }


def write_kernel(
    tuning: Tuning, ranges: Sequence[SizeRange], variants: Variants, dispatch: Dispatch
) -> Kernel:
    program = variants.program
    code, given = begin(program, tuning)
    layouts = next(iter(variants.by_tuned.values())).layouts
    forms = [Packed(*pair) for pair in layouts]
    forms += [Packed(block.output, None) for block in variants.ahead]
    packed = {form: form.declare(code, number) for number, form in enumerate(forms)}
    sources: dict[Tensor, Source] = {
        form.tensor: stored for form, (_, stored) in packed.items() if not form.strips
    }
    in_strips = {form: stored for form, (_, stored) in packed.items() if form.strips}
    for number in dispatch(code, program.sizes, list(variants.by_tuned)):
        _write_variant(Evaluator(code, sources | given), variants.by_tuned[number], in_strips)
    kept = {form: parameter for form, (parameter, stored) in packed.items() if stored.is_used}
    unread = [stored for _, stored in packed.values() if not stored.is_used]
    return end(code, program, tuning, ranges, given, kept, unread)


def end(
    code: Code,
    program: Program,
    tuning: Tuning,
    ranges: Sequence[SizeRange],
    given: Mapping[Tensor, Stored],
    packed: dict[Packed, Any],
    unread: Sequence[Stored] = (),
) -> Kernel:
    """What it never reads is not declared, so that it need not be passed."""
    used = frozenset(n for n, tensor in program.parameters.items() if given[tensor].is_used)
    unused = {stored.buffer for stored in (*given.values(), *unread) if not stored.is_used}
    statements = [
        each
        for each in code.scopes[0].statements
        if not (isinstance(each, tirx.DeclBuffer) and each.buffer in unused)
    ]
    body = tirx.stmt_seq(*range_checks(tuning.sizes, ranges), *statements, tirx.Evaluate(0))
    return Kernel(llvm_imports.around(body, code.imports), used, packed)


def write_packer(program: Program, tuning: Tuning, forms: Sequence[Packed]) -> tirx.PrimFunc:
    """It takes the constants, and then the packed tensors. It runs on any CPU."""
    code, parameters, sources = Code(), [], dict[Tensor, Source]()
    for position in tuning.constants:
        tensor = program.parameters[position]
        shape = [size.high for size in tensor.shape]
        parameters.append(tirx.decl_buffer(shape, tensor.dtype, tensor.name, layout=None))
        sources[tensor] = view(code, parameters[-1], [*map(Index.of, shape)])
    planner = Planner(program, tuning.hardware.model_copy(update={"vector_bits": 8}), {}, (), 0)
    for block in fixed_blocks(program, list(sources)):
        sources[block.output] = _whole(code, block.output) if block.combiner else block
        if block.combiner:
            write_rows(Evaluator(code, sources), planner.alone(block))
    values = Evaluator(code, sources)
    for number, form in enumerate(forms):
        parameter, target = form.declare(code, number)
        parameters.append(parameter)
        if copy := form.copy:
            clear_last_strip(values, copy, target)
            copy.write(values, target, 1, tuning.hardware.cores)
        else:
            block = replace(copy_of(form.tensor), output=replace(form.tensor))
            inner = values.with_sources({block.output: target})
            write_elements(inner, block, boxes.whole(block.extents), 1)
    return tirx.PrimFunc(
        parameters, llvm_imports.around(code.scopes[0].as_statement(), code.imports)
    )


def range_checks(sizes: Sequence[Any], ranges: Sequence[SizeRange]) -> list[Any]:
    """Buffers on the stack, among other things, count on them."""
    checks = []
    for size, each in zip(sizes, ranges, strict=True):
        message = (
            f"the size '{size.name}' is outside {each}, the range that this kernel serves; "
            "tune it for a wider range"
        )
        wide = size.astype("int64")
        is_inside = tirx.And(wide >= each.min, wide <= each.max)
        kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
        # The constructor's first two parameters have each other's names.
        checks.append(tirx.AssertStmt(is_inside, kind, [text]))
    return checks


def nearest(tuned: Sequence[Sequence[int]]) -> Dispatch:
    """By the reciprocals of the sizes, since what a variant spends on its edges falls with them."""

    def closeness(size: Index) -> Index:
        return Index.of(1 << 16) // (size + 3)

    def dispatch(code: Code, sizes: Sequence[Atom], numbers: Sequence[int]) -> Iterator[int]:
        first, *others = numbers
        if not others:
            yield first
            return
        distances = []
        for number in numbers:
            pairs = zip(sizes, tuned[number], strict=True)
            gaps = (closeness(Index.of(size)) - closeness(Index.of(at)) for size, at in pairs)
            distance = reduce(Index.__add__, (gap.max(gap * -1) for gap in gaps), Index.of(0))
            distances.append(code.settle(distance, 0, distance.high))
        for is_first in code.cases(distance - distances[0] for distance in distances[1:]):
            yield from [first] if is_first else dispatch(code, sizes, others)

    return dispatch


def _whole(code: Code, tensor: Tensor) -> Stored:
    return temporary(code, tensor.dtype, product_of(tensor.shape), dense(tensor.shape))


def _write_variant(values: Evaluator, variant: Variant, packed: Mapping[Packed, Stored]) -> None:
    values = values.with_sources({block.output: block for block in variant.inlined})
    for stage in variant.stages:
        results: list[Block] = [stage.blocks[-1]]
        if isinstance(stage, Rows):
            results = [block for block in stage.blocks if block.output not in stage.private]
        new = [block.output for block in results if block.output not in values.sources]
        values = values.with_sources({tensor: _whole(values.code, tensor) for tensor in new})
        if isinstance(stage, Rows):
            write_rows(values, stage)
            continue
        forms = (Packed(pack.tensor, pack.strips) for pack in stage.packs if not pack.placement)
        constants = {form.tensor: packed[form] for form in forms}
        write_tiles(values, stage, variant.inlined, constants)
