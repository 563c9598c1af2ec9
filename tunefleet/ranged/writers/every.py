"""Writes a kernel that has a writer."""

from collections.abc import Callable

from tunefleet.core.model_program import Writer
from tunefleet.core.ranges import SizeRange
from tunefleet.ranged import functions
from tunefleet.ranged.evaluation import Evaluator
from tunefleet.ranged.program import Program
from tunefleet.ranged.variants import Tuning
from tunefleet.ranged.writers.attention import write_attention
from tunefleet.ranged.writers.byte_products import write_byte_product
from tunefleet.ranged.writers.few_bits import write_few_bits
from tunefleet.ranged.writers.job import Job
from tunefleet.ranged.writers.joined_rows import write_joined_rows
from tunefleet.ranged.writers.winograd import write_winograd
from tunefleet.ranged.writers.word_products import write_word_product

_WRITERS: dict[Writer, Callable[[Job], None]] = {
    "attention": write_attention,
    "bytes": write_byte_product,
    "few_bits": write_few_bits,
    "joined_rows": write_joined_rows,
    "winograd": write_winograd,
    "words": write_word_product,
}


def written(
    writer: Writer, program: Program, tuning: Tuning, ranges: tuple[SizeRange, ...]
) -> functions.Kernel:
    code, given = functions.begin(program, tuning)
    values = Evaluator(code, {block.output: block for block in program.blocks} | given)
    _WRITERS[writer](job := Job(program, values, dict(tuning.function.attrs), tuning.hardware))
    return functions.end(code, program, tuning, ranges, given, job.packed)
