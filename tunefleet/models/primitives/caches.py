"""A decoder's cache of keys or values, which grows at each step."""

from tunefleet.models.graph import Tensor
from tunefleet.models.primitives.actions import act, require_at_most, require_equal
from tunefleet.models.primitives.movement import transpose
from tunefleet.models.sizes import Dim

EXTEND = "extend"


def extended(
    past: Tensor, new: Tensor, axis: int, length: Dim | None = None, offsets: Tensor | None = None
) -> Tensor:
    """Both, joined along the axis. With `offsets`, each batch's new rows start at its own.

    In memory the axis comes first, so that a session can add rows without moving any.
    """
    axis %= past.rank
    for n, pair in enumerate(zip(past.shape, new.shape, strict=True)):
        if n != axis:
            require_equal(*pair)
    length = past.shape[axis] + new.shape[axis] if length is None else length
    require_at_most(past.shape[axis], length)
    rows = Tensor((length, *new.shape[:axis], *new.shape[axis + 1 :]), new.dtype)
    act(EXTEND, [past, new, *([offsets] if offsets else [])], [rows], axis, length)
    return transpose(rows, [*range(1, axis + 1), 0, *range(axis + 1, rows.rank)])


def is_rows(x: Tensor) -> bool:
    return x.producer is not None and x.producer.name == EXTEND
