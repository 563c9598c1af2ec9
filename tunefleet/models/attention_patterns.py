"""Finds attention in a graph, however it was exported: two matmuls, and work on rows between."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tunefleet.models import sizes
from tunefleet.models.formulas import working_type
from tunefleet.models.graph import Computed, Tensor, is_number

_MOST_NODES = 24
_VIEWS = ("transpose", "slice", "expand", "reshape")


@dataclass(frozen=True)
class Attention:
    nodes: list[Computed]
    """In an order in which they can run. Only the last one's result is read by any other."""
    scores: Computed
    mix: Computed
    for_cpu: bool


def attention_from(
    scores: Computed, position: Mapping[Computed, int], taken: Collection[Computed], for_cpu: bool
) -> Attention | None:
    """If this is the product of the queries and the keys."""
    if not _is_product(scores) or not (between := _up_to_the_mix(scores, position, taken)):
        return None
    mix = between[-1]
    if not (for_cpu or _is_plain_softmax(between[:-1], scores.output)):
        return None
    lengths = scores.inputs[0].shape[-1], *mix.inputs[1].shape[-2:]
    if mix.output.shape[:-1] != scores.output.shape[:-1] or min(map(sizes.high, lengths)) < 2:
        return None
    operands = *scores.inputs, mix.inputs[1]
    nodes = {scores, *between, *_after(mix, taken)}
    nodes |= {node for x in operands for node in _before(x, taken)}
    return Attention(sorted(nodes, key=position.__getitem__), scores, mix, for_cpu)


def _is_plain_softmax(between: list[Computed], scores: Tensor) -> bool:
    """A GPU's kernel never sees a whole row, so it can do nothing else that needs one."""
    *before, last = [node for node in between if node.name != "cast"]
    is_in_line = all(
        node.output.only_user and node.output.shape == scores.shape for node in between
    )
    return is_in_line and last.name == "softmax" and all(n.kind != "reduction" for n in before)


def _is_product(node: Computed) -> bool:
    """With weights, a tuned matmul that packs them ahead of time is faster."""
    is_wide = working_type(node.output.dtype) == "float32"
    return node.name == "matmul" and is_wide and all(x.constant is None for x in node.inputs)


def _up_to_the_mix(
    scores: Computed, position: Mapping[Computed, int], taken: Collection[Computed]
) -> list[Computed]:
    """All that reads the scores, if each row stays apart until a second matmul takes them."""
    inner, found, waiting = {scores.output}, list[Computed](), set(scores.output.users)
    while waiting and len(found) < _MOST_NODES and not any(x.escapes for x in inner):
        found.append(node := min(waiting, key=position.__getitem__))
        waiting.remove(node)
        if node in taken:
            break
        if _is_product(node):
            shares, values = node.inputs
            is_mix = shares.shape == scores.output.shape and values not in inner and not waiting
            return found if is_mix and any(each.kind == "reduction" for each in found) else []
        if not _keeps_rows(node, inner, scores.output):
            break
        inner.add(node.output)
        waiting |= set(node.output.users)
    return []


def _keeps_rows(node: Computed, inner: Collection[Tensor], scores: Tensor) -> bool:
    result = node.output
    if result.rank < 2 or result.shape[-1] not in (1, scores.shape[-1]):
        return False
    if node.kind == "reshape":
        return result.shape[-1] == node.inputs[0].shape[-1]
    is_along_rows = node.kind == "reduction" and node.detail == (result.rank - 1,)
    if not (is_along_rows or node.kind == "elementwise" or node.name == "causal"):
        return False
    return all(x.shape[:-1] == result.shape[:-1] for x in node.inputs if x in inner)


def _before(x: Tensor, taken: Collection[Computed]) -> list[Computed]:
    """The views and the scaling that an operand can get as it is read."""
    chain: list[Computed] = []
    while x.only_user and isinstance(node := x.producer, Computed) and node not in taken:
        sources = [each for each in node.inputs if not is_number(each)]
        is_repeated = any(each.name == "expand" for each in chain)
        scales = node.name in ("multiply", "divide") and not is_repeated
        if not (scales or node.name in _VIEWS) or len(sources) != 1 or _joins_columns(node):
            break
        chain.append(node)
        (x,) = sources
    while chain and chain[-1].kind == "reshape":
        chain.pop()
    return chain


def _joins_columns(node: Computed) -> bool:
    """Neighbours in a row would then be found by division."""
    before, after = (x.shape[-1] if x.shape else 1 for x in (node.inputs[0], node.output))
    return node.kind == "reshape" and before // after * after != before


def _after(mix: Computed, taken: Collection[Computed]) -> list[Computed]:
    """Up to a transpose that moves whole rows."""
    chain, last = list[Computed](), mix
    while (node := last.output.only_user) and node not in taken and last.name != "transpose":
        stays = node.name == "cast" or (
            node.kind == "reshape" and node.output.shape[-1:] == mix.output.shape[-1:]
        )
        if not (stays or (node.name == "transpose" and node.detail[-1] == node.output.rank - 1)):
            break
        chain.append(last := node)
    while chain and chain[-1].kind == "reshape":
        chain.pop()
    return chain
