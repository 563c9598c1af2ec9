"""Recipes for operators that work along axes."""

from tests.fuzz.graphs import FLAG, FLOATS, NUMBERS, SIGNED
from tests.fuzz.recipes.book import recipe


@recipe("ArgMax ArgMin")
def position(g, name):
    x = g.tensor(NUMBERS, exact=True)
    settings = g.some(axis=(g.axis(x.rank),), keepdims=FLAG) | g.since(12, select_last_index=FLAG)
    g.add(name, x, **settings, exact=True)


@recipe("Hardmax LogSoftmax Softmax")
def softmax(g, name):
    x = g.tensor(ranks=(2, 3, 4), exact=name == "Hardmax")
    # A row with an infinity is all NaN in onnxruntime's float32, but not in its float64.
    g.is_finite_only |= name == "LogSoftmax" and x.dtype == "float64"
    g.add(name, x, **g.some(axis=(g.axis(x.rank),)))


@recipe("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd")
@recipe("ReduceSum ReduceSumSquare")
def reduction(g, name):
    is_extreme = name in ("ReduceMax", "ReduceMin")
    x = g.tensor((*SIGNED, "bool") if is_extreme else SIGNED)
    if name in ("ReduceLogSum", "ReduceProd"):
        x = g.input(g.shape(2), g.pick(*FLOATS), 0.8, 1.2)
    axes, settings = g.axes(x.rank), g.some(keepdims=FLAG)
    if g.opset < (13 if name == "ReduceSum" else 18):
        return g.add(name, x, **settings, **g.some(axes=(axes,)), exact=is_extreme)
    operand = g.pick(g.setting(axes), g.setting(axes), g.setting([]), None)
    return g.add(name, x, operand, **settings, **g.some(noop_with_empty_axes=FLAG))


@recipe("CumSum")
def cumulative_sum(g, name):
    x = g.tensor(SIGNED)
    g.add(name, x, g.setting(g.axis(x.rank)), **g.some(exclusive=FLAG, reverse=FLAG))


@recipe("TopK")
def top_k(g, name):
    g.is_finite_only = True
    x = g.tensor(SIGNED, exact=True)
    axis = g.axis(x.rank)
    k, settings = g.between(1, x.shape[axis]), g.since(11, largest=FLAG, sorted=(1, 1, 0))
    if g.opset < 10:
        return g.add(name, x, k=k, axis=axis, outputs=2, exact=True)
    return g.add(name, x, g.setting([k]), axis=axis, **settings, outputs=2, exact=True)
