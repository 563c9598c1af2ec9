"""The registry, once every family of operators has added to it."""

from tunefleet.models.operators import (  # noqa: F401
    arithmetic,
    attention,
    axes,
    boxes,
    control,
    einsum,
    few_bits,
    fused,
    indexing,
    layers,
    noise,
    pools,
    products,
    quantisation,
    quantised_layers,
    recurrent,
    resizing,
    sampling,
    shapes,
    spectra,
)
from tunefleet.models.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
