"""Recipes for sequences, optional values and branches."""

import numpy as np
from onnx import helper

from tests.fuzz.graphs import FEEDS, FLAG, SIGNED, tensor_type
from tests.fuzz.recipes.book import RECIPES, recipe


@recipe("ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase")
@recipe("SequenceInsert SequenceLength SplitToSequence")
def sequence(g, name):
    x = g.tensor(SIGNED, (2, 3))
    axis = g.axis(x.rank)
    if name == "SplitToSequence":
        sizes = g.pick(None, g.setting(g.between(1, 4)), g.setting(g.cuts(x.shape[axis])))
        (items,) = g.step(name, x, sizes, axis=axis, **g.some(keepdims=(1, int(bool(sizes)))))
        return g.move("SequenceAt", items, g.setting(g.pick(0, -1)))
    if name == "SequenceEmpty":
        (items,) = g.step("SequenceInsert", *g.step(name, dtype=tensor_type(x.dtype)), x)
    else:
        (items,) = g.step("SequenceConstruct", x, *(g.operand(x.shape, x.dtype) for _ in range(2)))
    place = g.pick(g.setting(g.between(-3, 2)), None)
    if name in ("SequenceAt", "SequenceLength"):
        return g.move(name, items, place if name == "SequenceAt" else None)
    if name in ("SequenceErase", "SequenceInsert"):
        inserted = [g.operand(x.shape, x.dtype)] * (name == "SequenceInsert")
        (items,) = g.step(name, items, *inserted, place)
    return g.move("ConcatFromSequence", items, axis=axis, **g.some(new_axis=FLAG))


@recipe("Optional OptionalGetElement OptionalHasElement")
def optional(g, name):
    # The reference, which has the last word on NaNs, cannot run these.
    g.is_finite_only = True
    x = g.tensor()
    if name == "OptionalHasElement" and g.chance():
        kind = helper.make_tensor_type_proto(tensor_type(x.dtype), x.shape)
        return g.move(name, *g.step("Optional", type=kind))
    return g.move("OptionalGetElement" if name == "Optional" else name, *g.step("Optional", x))


@recipe("If")
def branch(g, name):
    """Each branch is a random node, and then its sum, which has the same shape in both."""
    x, outer, results, bodies = g.tensor(("float32",), (2, 4)), g.nodes, g.results, {}
    for side in ("then_branch", "else_branch"):
        g.nodes, g.last = list(outer), x
        inner = g.pick("Clip", "Dropout", "LayerNormalization", "Max", "ReduceMax", "Resize", "Pad")
        RECIPES[inner](g, inner)
        (value,) = g.step("Cast", g.last or x, to=tensor_type("float32"))
        (total,) = g.step("ReduceL1", value, keepdims=0)
        body, g.results = g.nodes[len(outer) :], results
        for node in body:
            node.name += side
        output = helper.make_tensor_value_info(total.name, tensor_type("float32"), ())
        bodies[side] = helper.make_graph(body, side, [], [output])
    g.nodes = outer
    shape = g.pick((), (1,))
    flags = {kind: np.full(shape, n % 2 == 0) for n, kind in enumerate(FEEDS)}
    g.add(name, g.fed(flags), **bodies)
