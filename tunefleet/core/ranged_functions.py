"""An operator or a script with ranges of sizes. Its job builds one library, as a model's does."""

from typing import Literal

from pydantic import BaseModel

from tunefleet.core.conditions import Conditions
from tunefleet.core.model_program import Function
from tunefleet.core.signatures import Signature

USUAL_TWIN, LEAST_TWIN = "usual", "least"
"""The names of its tasks, as kernels. The library is named after the first."""
LIBRARY = "library.so"


class Probe(BaseModel, frozen=True):
    """Sizes at which the library is checked."""

    sizes: dict[str, int]
    module_json: str
    signature: Signature
    conditions: Conditions


class RangedFunction(BaseModel, frozen=True):
    form: Literal["ranged"] = "ranged"
    function: Function
    size_names: tuple[str, ...]
    probes: tuple[Probe, ...]
    """The usual sizes are first."""
