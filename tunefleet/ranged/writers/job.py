"""What a writer works from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefleet.core.hardware import Hardware
from tunefleet.ranged.evaluation import Evaluator
from tunefleet.ranged.functions import Packed
from tunefleet.ranged.memory import Stored
from tunefleet.ranged.program import Program


@dataclass
class Job:
    program: Program
    values: Evaluator
    """Each block is computed where it is read, until the writer stores it."""
    facts: Mapping[str, Any]
    hardware: Hardware
    packed: dict[Packed, Any] = field(default_factory=dict)
    """With a new parameter for each."""

    def pack(self, form: Packed) -> Stored:
        """A constant, as it is laid out when the model is built."""
        self.packed[form], stored = form.declare(self.values.code, len(self.packed))
        return stored
