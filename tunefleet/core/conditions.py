"""What a task's trials run on, and how close their results must be."""

from typing import Any

from pydantic import BaseModel


class Conditions(BaseModel, frozen=True):
    """What a task's trials run on. Results under other conditions are not comparable.

    Arguments go by position, because equal workloads may name them differently.
    """

    inputs_blob: str | None = None
    sample_names: dict[int, str] = {}
    ranges: dict[int, tuple[float, float]] = {}
    constants: tuple[int, ...] = ()
    flush_cache: bool = False
    cold_constants: bool = False
    """The constants are flushed from the caches before each run, as a large model's would be."""
    generator: str | None = None
    reference: str | None = None
    """The names under which the plugins supply these two."""
    params: dict[str, Any] = {}
    """The operator's, for that reference."""
    rival_of: int | None = None
    """The workload that defines the right result, if this is another implementation of it."""

    @property
    def has_outside_reference(self) -> bool:
        return self.reference is not None or self.rival_of is not None


class Tolerance(BaseModel, frozen=True):
    rtol: float
    atol: float = 0.0

    def accepts(self, relative_error: float | None, absolute_error: float | None) -> bool:
        if relative_error is None or absolute_error is None:
            return False
        return relative_error <= self.rtol or absolute_error <= self.atol
