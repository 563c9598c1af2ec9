"""NonMaxSuppression.

TVM swaps limits that are not constant for defaults, and its defaults are not ONNX's. Its kernel
keeps nothing if the overlap's limit is 0, and never suppresses a box whose score is not positive.
"""

import math
from typing import Any

from tvm import relax, tirx
from tvm.relax import op
from tvm.script import tirx as T

from tunefleet.models.operators.source import Source


def non_max_suppression(source: Source) -> Any:
    builder, (boxes, scores) = source.builder, map(source.sized, source.inputs[:2])
    batches, classes, count = scores.ty.shape.values
    room, stored = count, source.stored(2)
    if stored is not None and isinstance(count, tirx.IntImm):
        room = max(min(int(stored.item()), count.value), 1)
    limits = [
        relax.const([default], dtype) if (x := source.operand(n)) is None else op.reshape(x, [1])
        for n, default, dtype in ((2, 0, "int64"), (3, 0, "float32"), (4, -math.inf, "float32"))
    ]
    most_rows = batches * classes * room
    # A size that only the run knows is a variable of the kernel's own.
    sizes = [
        n.value if isinstance(n, tirx.IntImm) else tirx.Var("size", "int64")
        for n in (batches, classes, count, most_rows)
    ]
    kernel = _greedy_selection(sizes, takes_all=source.operand(4) is None)
    kinds = [relax.TensorType(shape, "int64") for shape in ((most_rows, 3), (2,))]
    function = builder.add_func(kernel, "non_max_suppression")
    found = builder.emit(
        relax.call_tir(function, [_corners(source, boxes), scores, *limits], kinds)
    )
    starts, steps = (relax.const([n, n], "int64") for n in (0, 1))
    selected = op.dynamic_strided_slice(found[0], starts, found[1], steps)
    return builder.match_cast(selected, relax.TensorType((tirx.Var("kept", "int64"), 3), "int64"))


def _corners(source: Source, boxes: Any) -> Any:
    """Each box's two least coordinates, and then its two greatest."""
    first, second = (op.strided_slice(boxes, [2], [n], [n + 2]) for n in (0, 2))
    if source.attributes.get("center_point_box"):
        half = op.multiply(second, source.number(0.5))
        return op.concat([op.subtract(first, half), op.add(first, half)], 2)
    return op.concat([op.minimum(first, second), op.maximum(first, second)], 2)


def _greedy_selection(sizes: list[Any], takes_all: bool) -> Any:
    """Gives rows of batch, class and box, and the shape of the part of them that it has filled."""
    batches, classes, count, most_rows = sizes

    @T.prim_func(private=True, s_tir=True)  # type: ignore[untyped-decorator]
    def select(  # type: ignore[no-untyped-def]
        boxes: T.Buffer((batches, count, 4), "float32"),  # type: ignore[valid-type]
        scores: T.Buffer((batches, classes, count), "float32"),  # type: ignore[valid-type]
        most: T.Buffer((1,), "int64"),  # type: ignore[valid-type]
        most_overlap: T.Buffer((1,), "float32"),  # type: ignore[valid-type]
        floor: T.Buffer((1,), "float32"),  # type: ignore[valid-type]
        rows: T.Buffer((most_rows, 3), "int64"),  # type: ignore[valid-type]
        filled: T.Buffer((2,), "int64"),  # type: ignore[valid-type]
    ):
        waiting = T.alloc_buffer((count,), "int32")
        left = T.alloc_buffer((1,), "int32")
        spared = T.alloc_buffer((1,), "int32")
        best = T.alloc_buffer((1,), "int32")
        for row, column in T.grid(most_rows, 3):
            rows[row, column] = T.int64(0)
        filled[0] = T.int64(0)
        filled[1] = T.int64(3)
        for b, c in T.grid(batches, classes):
            left[0] = 0
            for box in range(count):
                if T.bool(takes_all) or scores[b, c, box] > floor[0]:
                    waiting[left[0]] = T.int32(box)
                    left[0] = left[0] + 1
            for turn in range(count):
                if left[0] > 0 and T.int64(turn) < most[0]:
                    best[0] = waiting[0]
                    for n in range(left[0]):
                        if scores[b, c, waiting[n]] > scores[b, c, best[0]]:
                            best[0] = waiting[n]
                    rows[filled[0], 0] = T.int64(b)
                    rows[filled[0], 1] = T.int64(c)
                    rows[filled[0], 2] = T.int64(best[0])
                    filled[0] = filled[0] + T.int64(1)
                    spared[0] = 0
                    for n in range(left[0]):
                        overlap = _overlap(boxes, b, best[0], waiting[n])
                        if waiting[n] != best[0] and overlap <= most_overlap[0]:
                            waiting[spared[0]] = waiting[n]
                            spared[0] = spared[0] + 1
                    left[0] = spared[0]

    return select


def _overlap(boxes: Any, batch: Any, first: Any, second: Any) -> Any:
    """Intersection over union, and 0 if the boxes are apart, empty or not numbers."""
    a, b = ([boxes[batch, box, n] for n in range(4)] for box in (first, second))
    height, width = (tirx.min(a[n + 2], b[n + 2]) - tirx.max(a[n], b[n]) for n in (0, 1))
    own, other = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    ratio = height * width / (own + other - height * width)
    return tirx.Select(tirx.all(height > 0, width > 0, ratio > 0), ratio, tirx.const(0, "float32"))
