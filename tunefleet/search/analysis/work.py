"""The arithmetic and the bytes that no schedule of a function can do without."""

import math
from collections import Counter
from collections.abc import Collection

import tvm
from tvm import s_tir

from tunefleet.compiler.ir import load_module
from tunefleet.core.rooflines import Work
from tunefleet.protocol.steps import BuildRequest
from tunefleet.search.analysis.blocks import Unrecognised, read_blocks
from tunefleet.search.analysis.sieves import sieves_of


def work_for(request: BuildRequest) -> Work | None:
    return work_of(load_module(request.module_json), request.constants)


def work_of(module: tvm.IRModule, constants: Collection[int] = ()) -> Work | None:
    """None for a function that is not made of plain loops."""
    if not isinstance(module["main"].body, s_tir.SBlockRealize):
        return None
    try:
        blocks = read_blocks(schedule := s_tir.Schedule(module))
    except Unrecognised:
        return None
    products = Counter[str]()
    for block in blocks:
        if block.reduced and len({read.name for read in block.reads}) > 1:
            sparsity = math.prod(sieve.modulus for sieve in sieves_of(block, blocks, schedule))
            products[str(block.reads[0].buffer.dtype)] += block.size // sparsity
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
    constant_bytes = sum(touched[n] for n in constants)
    return Work(products=products, all_bytes=sum(touched), constant_bytes=constant_bytes)
