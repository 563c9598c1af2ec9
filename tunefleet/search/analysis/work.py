"""The arithmetic and the bytes that no schedule of a function can do without."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import tvm
from tvm import s_tir

from tunefleet.search.analysis.blocks import read_blocks


@dataclass(frozen=True)
class Work:
    products: Counter[str]
    """Multiply-adds, by the type of their first operand."""
    all_bytes: int
    constant_bytes: int


def work_of(module: tvm.IRModule, constants: Collection[int] = ()) -> Work:
    """Raises `Unrecognised`."""
    schedule = s_tir.Schedule(module)
    blocks, products = read_blocks(schedule), Counter[str]()
    for block in blocks:
        if block.reduced and len({read.name for read in block.reads}) > 1:
            products[str(block.reads[0].buffer.dtype)] += block.size
    touched = []
    for parameter in schedule.mod["main"].params:
        uses = [
            (block.size, access)
            for block in blocks
            for access in (*block.reads, *block.writes)
            if access.buffer.same_as(parameter)
        ]
        # A gather reads only a part of its table.
        whole = max((math.prod(access.shape) * access.item_size for _, access in uses), default=0)
        touched.append(min(whole, sum(count * access.item_size for count, access in uses)))
    return Work(products, sum(touched), sum(touched[n] for n in constants))
