"""Finds the terms of a sum that are zeros by their place, as in a transposed convolution."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all, substituted
from tunefleet.search.analysis.blocks import Block


@dataclass(frozen=True)
class Sieve:
    """A term is 0 unless the modulus divides the offset plus each axis times its factor."""

    modulus: int
    offset: int
    factors: tuple[int, ...]

    def period(self, axis: int) -> int:
        return self.modulus // math.gcd(self.factors[axis], self.modulus)


def sieves_of(block: Block, blocks: list[Block], schedule: s_tir.Schedule) -> tuple[Sieve, ...]:
    """Those that pass only some of the terms of each sum."""

    def node_of(each: Block) -> Any:
        return schedule.get(schedule.get_sblock(each.name))

    own = node_of(block)
    if not isinstance(own.body, tirx.BufferStore) or not isinstance(own.body.value, tirx.Add):
        return ()
    total, term = own.body.value.a, own.body.value.b
    if not isinstance(total, tvm.ir.TensorLoad) or not total.source.same_as(own.body.buffer):
        return ()
    earlier = [b for b in blocks[: blocks.index(block)] if not (b.reduced or b.in_place)]
    stores = {b.writes[0].buffer: node_of(b).body for b in earlier if _fills_its_buffer(b)}
    axes = [axis.var for axis in own.iter_vars]
    found = filter(None, (_as_sieve(test, axes) for test in _needed_by(term, stores)))
    long_axes = [axis for axis in block.reduced if block.extents[axis] > 1]
    return tuple(s for s in dict.fromkeys(found) if any(s.period(a) > 1 for a in long_axes))


def _fills_its_buffer(block: Block) -> bool:
    write = block.writes[0]
    sizes = [1 if axis is None else block.extents[axis] for axis in write.plain]
    return tuple(sizes) == write.shape and math.prod(sizes) == block.size


def _needed_by(value: Any, stores: Mapping[Any, Any]) -> Iterator[Any]:
    """Conditions without which the value is 0."""
    if isinstance(value, tirx.Cast):
        yield from _needed_by(value.value, stores)
    elif isinstance(value, tirx.Mul):
        yield from (*_needed_by(value.a, stores), *_needed_by(value.b, stores))
    elif isinstance(value, tvm.ir.TensorLoad):
        if isinstance(store := stores.get(value.source), tirx.BufferStore):
            places = zip(store.indices, value.indices, strict=True)
            at = {a: i.astype(a.ty.dtype) for a, i in places if isinstance(a, tirx.Var)}
            yield from _needed_by(substituted(store.value, at), stores)
    elif (choice := _as_choice(value)) and getattr(choice[2], "value", None) == 0:
        yield from (*_conjuncts(choice[0]), *_needed_by(choice[1], stores))


def _as_choice(value: Any) -> list[Any] | None:
    if isinstance(value, tirx.Select):
        return [value.condition, value.true_value, value.false_value]
    is_call = isinstance(value, tvm.ir.Call)
    return (
        [*value.args] if is_call and getattr(value.op, "name", "") == "prim.if_then_else" else None
    )


def _conjuncts(test: Any) -> list[Any]:
    return [*_conjuncts(test.a), *_conjuncts(test.b)] if isinstance(test, tirx.And) else [test]


def _as_sieve(test: Any, axes: list[Any]) -> Sieve | None:
    """From `index % modulus == rest`."""
    if not (isinstance(test, tirx.EQ) and isinstance(test.a, tirx.FloorMod | tirx.Mod)):
        return None
    index, modulus, rest = test.a.a, test.a.b, test.b
    if find_all(index, tvm.ir.TensorLoad) or not isinstance(modulus, tirx.IntImm):
        return None
    linear = [*map(tvm.sym.Analyzer().simplify, tvm.sym.detect_linear_equation(index, axes))]
    if (
        not linear
        or modulus.value < 2
        or not all(isinstance(n, tirx.IntImm) for n in (*linear, rest))
    ):
        return None
    *factors, offset = (number.value % modulus.value for number in linear)
    return Sieve(modulus.value, (offset - rest.value) % modulus.value, tuple(factors))
