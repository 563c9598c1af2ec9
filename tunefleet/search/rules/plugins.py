"""The space of the plugins' schedule rules and tensor intrinsics.

Each rule gets the first look at every block, and stock's rules schedule those that it leaves.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.schedule_rule import MultiLevelTilingWithIntrin, PyScheduleRule

from tunefleet.compiler import traces
from tunefleet.compiler.extensions import blaming, callable_name, supplied
from tunefleet.compiler.ir import find_all
from tunefleet.core.hardware import Hardware
from tunefleet.search.choices import Candidate
from tunefleet.search.rules.stock import StockSpace, sketches_of, tune_context

_CUSTOM_RULE = "schedule_rule"
"""Stock's rules skip a block with this annotation, and call the registered rule that it names."""
_NO_FURTHER_RULE = "None"
_WIDEST_TILE = 64


def plugin_space(module: tvm.IRModule, hardware: Hardware) -> StockSpace | None:
    """None if no rule applies. Raises `PluginError` if one raises."""
    if not supplied.key:
        return None
    tiled = [] if hardware.gpu else supplied.intrinsics
    sketches = []
    for rule in (*supplied.rules, *map(_tiling_for, tiled)):
        outcome = _Outcome()
        with blaming(f"the plugin's rule {callable_name(rule)}"):
            made = sketches_of(tune_context(module, hardware, [_Final(rule, outcome)]))
            if outcome.error:
                raise outcome.error
        sketches += made if outcome.has_applied else []
    if any(_CUSTOM_RULE in b.annotations for b in find_all(module["main"].body, s_tir.SBlock)):
        with blaming("a registered schedule rule"):
            sketches += sketches_of(tune_context(module, hardware))
    if not sketches:
        return None
    return _PluginSpace(module, hardware, sketches)


class _PluginSpace(StockSpace):
    def __init__(
        self, module: tvm.IRModule, hardware: Hardware, sketches: list[s_tir.Trace]
    ) -> None:
        super().__init__(module, hardware, sketches, [meta_schedule.postproc.RewriteTensorize()])
        self.name = f"plugins/1/{supplied.key[:16]}"

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        schedule = super().schedule(candidate)
        kinds = {instruction[0] for instruction in traces.encode(schedule.trace)[0]}
        # Where the intrinsic does not match after all, stock only logs it.
        if "Tensorize" not in kinds and "auto_tensorize" in str(schedule.trace):
            raise ValueError("the intrinsic does not match")
        return schedule


def _tiling_for(intrinsic: str) -> Any:
    reuse = meta_schedule.schedule_rule.ReuseType(req="may", levels=[1, 2], scope="global")
    return MultiLevelTilingWithIntrin(
        intrinsic, "SSRSRS", max_innermost_factor=_WIDEST_TILE, reuse_write=reuse
    )


@dataclass
class _Outcome:
    has_applied: bool = False
    error: Exception | None = None
    """Kept aside, since it would lose its type and its traceback on the way through TVM."""


@derived_object
class _Final(PyScheduleRule):  # type: ignore[misc]
    """Keeps later rules off the blocks that a rule has scheduled, and notes whether it did any."""

    def __init__(self, rule: Any, outcome: _Outcome) -> None:
        self._rule, self._outcome = rule, outcome

    def _initialize_with_tune_context(self, context: meta_schedule.TuneContext) -> None:
        if isinstance(self._rule, meta_schedule.ScheduleRule):
            self._rule._initialize_with_tune_context(context)

    def clone(self) -> Any:
        return _Final(self._rule, self._outcome)

    def apply(self, schedule: s_tir.Schedule, block: Any) -> list[s_tir.Schedule]:
        is_stock = isinstance(self._rule, meta_schedule.ScheduleRule)
        if not is_stock and not schedule.get(block).iter_vars:
            return [schedule]
        before, given = len(schedule.trace.simplified(True).insts), schedule.copy()
        try:
            made = self._rule.apply(given, block) if is_stock else self._rule(given, block)
        except Exception as error:
            made, self._outcome.error = None, error
        changed = [each for each in made or () if len(each.trace.simplified(True).insts) > before]
        for each in changed:
            # Tensorizing removes the block.
            with suppress(Exception):
                each.annotate(block, _CUSTOM_RULE, _NO_FURTHER_RULE)
        self._outcome.has_applied |= bool(changed)
        return changed or [schedule]
