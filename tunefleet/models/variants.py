"""Which implementations of each group are plausible enough to tune."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tunefleet.core.model_plan import WEIGHTS, Layout, Steps
from tunefleet.core.tensors import Array
from tunefleet.models import precision, sizes
from tunefleet.models.formulas import Storage
from tunefleet.models.fusion import Group
from tunefleet.models.graph import Computed, Offer, Tensor
from tunefleet.models.integer_operands import IntegerOperands
from tunefleet.models.kernels import Algorithm, Variant
from tunefleet.models.primitives import winograd
from tunefleet.models.primitives.windows import Convolution

_REORDERING = ("transpose", "reshape", "shuffle")
_NARROWEST_VECTOR = 8
_FEW_CHANNELS = 4
_FEW_OUTPUTS = 32
"""For so few, Winograd's transforms take longer than the products that they save in bfloat16."""
_SMALL_IMAGE = 16
"""Up to this width, few register tiles divide a row."""


@dataclass(frozen=True)
class Device:
    is_cpu: bool
    multiplies_bytes: bool
    has_only_avx2: bool
    dot_types: Collection[str]
    """The inputs for which it has AVX-512's dot products."""
    mixes: bool
    """Whether each product's precision is left for the choice to make."""


def has_two_layouts(tensor: Tensor) -> bool:
    """With one channel or one pixel, they are the same bytes."""
    return tensor.rank > 2 and 1 not in (tensor.shape[1], sizes.count(tensor.shape[2:]))


def plausible_variants(groups: Sequence[Group], device: Device) -> dict[Group, list[Variant]]:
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
            variants[group] = [Variant(plain, "plain", writer=group.writer)]
            continue
        if core is None and not _keeps_an_image(group, images):
            variants[group] = [Variant(reads, "plain")]
            continue
        images.add(group.output)
        readers = [owners.get(user) for user in group.output.users]
        ends_plain = has_two_layouts(group.output) and (
            group.output.escapes or any(g is None or _reads_only_plain(g) for g in readers)
        )
        if core is not None and isinstance(core.detail, Convolution):
            variants[group] = _convolutions(core, reads, ends_plain, device.is_cpu)
        else:
            variants[group] = [Variant(reads, "channels_last")]
            variants[group] += [Variant(plain, "plain")] * (ends_plain and "plain" in reads[:1])
    for group, (only, *others) in variants.items():
        if device.is_cpu and not others and _joins_rows(group, only):
            variants[group] = [replace(only, writer="joined_rows")]
    return {group: _in_its_precision(group, found, device) for group, found in variants.items()}


def _in_its_precision(group: Group, variants: list[Variant], device: Device) -> list[Variant]:
    if precision.multiplies_bytes(group):
        if _takes_words(group, "uint8", device):
            return [replace(variants[0], writer="words")]
        if _is_better_written(group, device):
            return _with_winograd(group, [_written(variants[0])])
        if not device.multiplies_bytes and precision.gains_from_widening(group):
            return _with_winograd(group, [replace(x, operand_type="int16") for x in variants])
    if not (group.core and (offers := group.core.offers)):
        return variants
    # Winograd's transforms would magnify a float's rounding.
    others = [each for each in variants if not each.winograd_tile]
    if device.mixes:
        if variants[-1].writer and not device.multiplies_bytes:
            return variants
        exact = [replace(each, writer=None) for each in variants]
        return [*exact, *(x for offer in offers for x in _rounded(group, others, offer, device))]
    (offer,) = offers
    rounded = _rounded(group, others, offer, device)
    if offer.steps:
        return rounded if device.multiplies_bytes else _with_winograd(group, rounded)
    if rounded[0].writer != "words":
        return [*rounded, *(each for each in variants if each.winograd_tile)]
    is_wide = variants[-1].writer and sizes.low(group.output.shape[1]) > _FEW_OUTPUTS
    return [variants[-1], *rounded] if is_wide else rounded


def _is_better_written(group: Group, device: Device) -> bool:
    """For a product of bytes."""
    return device.has_only_avx2 and precision.fills_words(group)


def _takes_words(group: Group, dtype: str, device: Device) -> bool:
    return dtype in device.dot_types and precision.suits_words(group)


def _in_words(group: Group, variant: Variant) -> list[Variant]:
    """As it rounds an image of few channels, it can read that in either layout."""
    assert group.core
    variant, layer = replace(variant, writer="words"), group.core.detail
    if variant.algorithm != "direct" or layer.depth > _FEW_CHANNELS:
        return [variant]
    return [variant, replace(variant, reads=("plain", *variant.reads[1:]))]


def _integer_weights(group: Group, steps: Steps | None) -> Array:
    weights = group.core.inputs[WEIGHTS].constant if group.core else None
    assert weights is not None
    return IntegerOperands("uint8", steps, 1).constants(weights)[0]


def _written(variant: Variant) -> Variant:
    """A convolution is a matmul to the writer of bytes."""
    return replace(variant, algorithm="im2col" if variant.algorithm else None, writer="bytes")


def _with_winograd(group: Group, variants: list[Variant]) -> list[Variant]:
    """In int16, which has room for its transforms. Of two written kernels, the first is used."""
    assert group.core
    if not (first := variants[0]).algorithm:
        return variants
    weights = _integer_weights(group, first.offer.steps if first.offer else None)
    if not (tile := winograd.tile_for_bytes(group.core.detail, weights)):
        return variants
    fast = replace(first, algorithm="winograd", winograd_tile=tile, operand_type="int16")
    return [replace(fast, writer="winograd"), first]


def _rounded(group: Group, variants: list[Variant], offer: Offer, device: Device) -> list[Variant]:
    if offer.steps is None:
        weights = precision.weights_of(group)
        found = [
            replace(each, offer=offer, operand_type="bfloat16", rounded_weights=weights)
            for each in variants
        ]
        return _in_words(group, found[0]) if _takes_words(group, "bfloat16", device) else found
    if _takes_words(group, "uint8", device):
        return _in_words(group, replace(variants[0], offer=offer, operand_type="uint8"))
    if _is_better_written(group, device):
        return [_written(replace(variants[0], offer=offer, operand_type="uint8"))]
    # A dot product of bytes needs the channels side by side.
    return [
        replace(each, offer=offer, operand_type="uint8" if device.multiplies_bytes else "int16")
        for each in variants
        if not each.algorithm or each.reads[0] == "channels_last"
    ]


def _joins_rows(group: Group, variant: Variant) -> bool:
    """Whether it joins parts of fixed widths along the last axis in memory, and reorders none."""
    output = group.output
    if group.core or any(x.kind == "reduction" or x.name in _REORDERING for x in group.nodes):
        return False
    layouts = (k for x, k in zip(group.inputs, variant.reads, strict=True) if _is_image(x))
    if not output.rank or {*layouts} - {variant.writes}:
        return False
    last = Storage.of(output.shape, variant.writes).order[-1]
    return any(
        node.name == "concat"
        and (node.output.rank, node.detail) == (output.rank, last)
        and all(isinstance(x.shape[last], int) for x in node.inputs)
        for node in group.nodes
    )


def _is_image(tensor: Tensor) -> bool:
    return tensor.constant is None and has_two_layouts(tensor)


def _reads_only_plain(group: Group) -> bool:
    return group.core is not None and group.core.kind == "matmul"


def _keeps_an_image(group: Group, images: set[Tensor]) -> bool:
    reads_one = any(x in images and x.rank == group.output.rank for x in group.inputs)
    return reads_one and all(node.name != "transpose" for node in group.nodes)


def _convolutions(
    node: Computed, reads: tuple[Layout, ...], ends_plain: bool, for_cpu: bool
) -> list[Variant]:
    layer: Convolution = node.detail
    window, groups, channels = layer.window, layer.groups, sizes.low(layer.shape[1])
    is_pointwise, is_shallow = max(window.size) == 1, layer.depth < _NARROWEST_VECTOR
    is_small = sizes.usual(window.counts[-1]) <= _SMALL_IMAGE
    algorithms: list[Algorithm] = ["im2col" if is_pointwise and groups == 1 else "direct"]
    if groups == 1 and not (is_pointwise or is_shallow) and is_small:
        algorithms.append("im2col")
    last = tuple[Layout, ...](("channels_last", *reads[1:]))
    variants = [Variant(last, "channels_last", algorithm) for algorithm in algorithms]
    has_weights = node.inputs[WEIGHTS].constant is not None
    if has_weights and layer.dtype == "float32" and (tile := winograd.tile_for(layer)):
        variants.append(Variant(last, "channels_last", "winograd", tile))
        if for_cpu and winograd.is_better_written(layer):
            return [variants[0], replace(variants[-1], writer="winograd")]
    starts_plain = reads[0] == "plain" and has_two_layouts(node.inputs[0])
    is_depthwise = groups == channels and layer.depth == 1
    # A dot product of bytes needs the channels side by side.
    if starts_plain and not is_depthwise and layer.operand_type != "uint8":
        variants.append(Variant(reads, "channels_last", "direct"))
    is_narrow = (channels if is_depthwise else channels // groups) < _NARROWEST_VECTOR
    if (is_narrow and has_two_layouts(node.output)) or (starts_plain and ends_plain):
        variants.append(Variant(tuple("plain" for _ in reads), "plain", "direct"))
    return variants
