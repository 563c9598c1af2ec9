"""Which implementations of each group are plausible enough to tune."""

from collections.abc import Sequence

from tunefleet.core.model_plan import Layout
from tunefleet.models import windows, winograd
from tunefleet.models.fusion import Group
from tunefleet.models.graph import Node, Tensor
from tunefleet.models.kernels import WEIGHTS, Algorithm, Variant

_NARROWEST_VECTOR = 8
_SMALL_IMAGE = 16
"""Up to this width, few register tiles divide a row."""


def has_two_layouts(tensor: Tensor) -> bool:
    """With one channel or one pixel, they are the same bytes."""
    shape = tensor.shape
    return len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1


def plausible_variants(groups: Sequence[Group]) -> dict[Group, list[Variant]]:
    """Channels go last from each convolution or pooling on, for as long as readers can follow."""
    owners = {node: group for group in groups for node in group.nodes}
    images: set[Tensor] = set()
    variants = {}
    for group in groups:
        reads = tuple[Layout, ...](
            "channels_last" if x in images else "plain" for x in group.inputs
        )
        core, plain = group.core, tuple[Layout, ...]("plain" for _ in reads)
        if _reads_only_plain(group):
            variants[group] = [Variant(plain, "plain")]
            continue
        if len(group.output.shape) != 4 or any(n.operator == "permute_dims" for n in group.nodes):
            variants[group] = [Variant(reads, "plain")]
            continue
        if core is None and reads == plain:
            variants[group] = [Variant(plain, "plain")]
            continue
        images.add(group.output)
        readers = [owners.get(user) for user in group.output.users]
        ends_plain = has_two_layouts(group.output) and (
            group.output.escapes or any(g is None or _reads_only_plain(g) for g in readers)
        )
        if core is not None and windows.is_convolution(core):
            variants[group] = _convolutions(core, reads, ends_plain)
        else:
            variants[group] = [Variant(reads, "channels_last")]
            variants[group] += [Variant(plain, "plain")] * (ends_plain and "plain" in reads[:1])
    return variants


def _reads_only_plain(group: Group) -> bool:
    return group.core is not None and group.core.operator == "matmul"


def _convolutions(node: Node, reads: tuple[Layout, ...], ends_plain: bool) -> list[Variant]:
    window, groups = windows.Window.of(node), int(node.attributes.groups)
    channels, group_in = node.inputs[WEIGHTS].shape[:2]
    is_pointwise, is_shallow = window.size == (1, 1), group_in < _NARROWEST_VECTOR
    algorithms: list[Algorithm] = ["im2col" if is_pointwise and groups == 1 else "direct"]
    if groups == 1 and not (is_pointwise or is_shallow) and window.counts[1] <= _SMALL_IMAGE:
        algorithms.append("im2col")
    last = tuple[Layout, ...](("channels_last", *reads[1:]))
    variants = [Variant(last, "channels_last", algorithm) for algorithm in algorithms]
    if tile := winograd.tile_for(node):
        variants.append(Variant(last, "channels_last", "winograd", tile))
    starts_plain = reads[0] == "plain" and has_two_layouts(node.inputs[0])
    is_depthwise = groups == channels and group_in == 1
    if starts_plain and not is_depthwise:
        variants.append(Variant(reads, "channels_last", "direct"))
    is_narrow = (channels if is_depthwise else channels // groups) < _NARROWEST_VECTOR
    if (is_narrow and has_two_layouts(node.output)) or (starts_plain and ends_plain):
        variants.append(Variant(tuple("plain" for _ in reads), "plain", "direct"))
    return variants
