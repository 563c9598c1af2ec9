"""What the nodes of an ONNX graph read, and the order in which they can run."""

from collections.abc import Collection, Iterable
from graphlib import TopologicalSorter

import onnx

from tunefleet.formats.onnx_files import parts_of

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def operands_of(node: onnx.NodeProto) -> list[str]:
    """With the values that its subgraphs take from around them."""
    names = list(node.input)
    for graph in subgraphs_of(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [
            *(n for inner in graph.node for n in operands_of(inner)),
            *(v.name for v in graph.output),
        ]
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def is_random(node: onnx.NodeProto) -> bool:
    """Or whether a node inside it is."""
    nodes = parts_of(node, onnx.NodeProto) if subgraphs_of(node) else [node]
    return any(each.op_type.startswith(_RANDOM) for each in nodes)


def leading_to(names: Iterable[str], nodes: Collection[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes that these values need, in their own order if they can run in that."""
    listed = list(nodes)
    producers = {name: n for n, node in enumerate(listed) for name in node.output}
    needs: dict[int, list[int]] = {}
    waiting = [producers[name] for name in names if name in producers]
    while waiting:
        if (number := waiting.pop()) not in needs:
            needs[number] = [producers[x] for x in operands_of(listed[number]) if x in producers]
            waiting += needs[number]
    is_sorted = all(earlier < number for number in needs for earlier in needs[number])
    return [
        listed[n] for n in (sorted(needs) if is_sorted else TopologicalSorter(needs).static_order())
    ]
