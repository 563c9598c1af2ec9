"""NonMaxSuppression."""

import math
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tunefleet.models import sizes
from tunefleet.models.graph import Tensor, constant
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions, routines
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move


@converts("NonMaxSuppression", "center_point_box")
def _non_max_suppression(source: Source) -> Tensor:
    boxes, scores = source.x, source[1]
    batches, classes, count = scores.shape
    for pair in zip(boxes.shape, (batches, count, 4), strict=True):
        actions.require_equal(*pair)
    limits = [
        move.reshape(source.operand(n) or constant(default, dtype), [1])
        for n, default, dtype in ((2, 0, "int64"), (3, 0, "float32"), (4, -math.inf, "float32"))
    ]
    most = sizes.LARGEST if limits[0].constant is None else int(limits[0].constant.item())
    room = batches * classes * sizes.minimum(count, min(max(most, 0), sizes.LARGEST))
    if room == 0:
        return move.filled((0, 3), 0, "int64")
    rows, filled = actions.routine(
        "non_max_suppression",
        _greedy_selection(takes_all=source.operand(4) is None),
        [_corners(source, op.cast(boxes, "float32")), op.cast(scores, "float32"), *limits],
        [Tensor((room, 3), "int64"), Tensor((1,), "int64")],
    )
    return move.cut(rows, 0, 0, sizes.clamped(actions.elements_of(filled)[0], 0, room))


def _corners(source: Source, boxes: Tensor) -> Tensor:
    """Each box's two least coordinates, and then its two greatest."""
    first, second = move.split(boxes, 2, [2, 2])
    if source.get("center_point_box"):
        half = op.multiply(second, 0.5)
        return move.concat([op.subtract(first, half), op.add(first, half)], 2)
    return move.concat([op.minimum(first, second), op.maximum(first, second)], 2)


def _greedy_selection(takes_all: bool) -> Any:
    """Gives rows of batch, class and box, and how many of them it has filled."""
    batches, classes, count, most_rows = routines.free_sizes(4)

    @T.prim_func(private=True, s_tir=True)  # type: ignore[untyped-decorator]
    def select(  # type: ignore[no-untyped-def]
        boxes: T.Buffer((batches, count, 4), "float32"),  # type: ignore[valid-type]
        scores: T.Buffer((batches, classes, count), "float32"),  # type: ignore[valid-type]
        most: T.Buffer((1,), "int64"),  # type: ignore[valid-type]
        most_overlap: T.Buffer((1,), "float32"),  # type: ignore[valid-type]
        floor: T.Buffer((1,), "float32"),  # type: ignore[valid-type]
        rows: T.Buffer((most_rows, 3), "int64"),  # type: ignore[valid-type]
        filled: T.Buffer((1,), "int64"),  # type: ignore[valid-type]
    ):
        waiting = T.alloc_buffer((count,), "int32")
        left = T.alloc_buffer((1,), "int32")
        spared = T.alloc_buffer((1,), "int32")
        best = T.alloc_buffer((1,), "int32")
        filled[0] = T.int64(0)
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
