"""The plugin API. Stored pickles name this module and its classes, so they must stay here."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from tunefleet.core.dtypes import CustomType

if TYPE_CHECKING:
    import numpy as np
    from tvm import IRModule, s_tir, te, tirx
    from tvm.runtime import Module
    from tvm.s_tir.meta_schedule import ScheduleRule
    from tvm.s_tir.schedule import SBlockRV
    from tvm.target import Target

    from tunefleet.core.signatures import Argument
    from tunefleet.core.tensors import Array

    Implementation = Callable[..., tirx.PrimFunc | IRModule | Sequence[te.Tensor]]
    Rule: TypeAlias = (
        Callable[[s_tir.Schedule, SBlockRV], Sequence[s_tir.Schedule] | None] | ScheduleRule
    )
    Generator = Callable[[np.random.Generator, Sequence[Argument]], Sequence[Array]]
    ReferenceFunction = Callable[..., Array | Sequence[Array]]

_WIDTHS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Datatype(CustomType):
    """A type that TIR calls `custom[name]bits`. Its C functions see it as an unsigned integer."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError(f"{self.name!r} cannot name a type; use letters, digits and '_'")
        if self.bits not in _WIDTHS:
            raise ValueError(f"type {self.name} has {self.bits} bits; choose from {_WIDTHS}")


@dataclass(frozen=True)
class Operator:
    """Under one of the catalog's names, it adds to the catalog's own implementation."""

    name: str
    implementations: Mapping[str, Implementation]
    """Each takes the workload's parameters by keyword. The first defines the right result."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise ValueError(f"{self.name!r} cannot name an operator; use a-z, 0-9 and '_'")
        if not isinstance(self.implementations, Mapping) or not self.implementations:
            raise ValueError(f"give operator {self.name} its implementations as {{name: function}}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Plugin:
    initializer: Callable[[], None] | str | None = None
    f_build: Callable[[IRModule, Target, None], Module] | str | None = None
    f_export: Callable[[Module], str] | str | None = None
    """These three are as in stock's `LocalBuilder`. A string names a registered function."""
    operators: Sequence[Operator] = ()
    rules: Sequence[Rule] = ()
    """A rule returns the schedules that it makes of a block, or None to leave the block alone."""
    intrinsics: Mapping[str, tuple[tirx.PrimFunc, tirx.PrimFunc]] = field(default_factory=dict)
    """Each one's description and implementation."""
    datatypes: Sequence[Datatype] = ()
    c_sources: Sequence[str] = ()
    """The texts to link into every kernel."""
    inputs: Mapping[str, Generator] = field(default_factory=dict)
    references: Mapping[str, ReferenceFunction] = field(default_factory=dict)
    """These two go by the name of a workload, or of its operator or function."""

    def __post_init__(self) -> None:
        if isinstance(self.c_sources, str):
            raise TypeError("c_sources is a list of texts; put the one text in a list")

    def register(self) -> None:
        """Teach this process's TVM the datatypes and the intrinsics. Workers do it themselves."""
        from tunefleet.compiler import traces
        from tunefleet.compiler.patches import custom_types

        for datatype in self.datatypes:
            custom_types.register(datatype)
        for name, (description, implementation) in self.intrinsics.items():
            traces.register_intrinsic(name, description, implementation)
