"""Two products with a softmax between them, as one kernel that never stores its scores.

The trace schedules the three apart, for stock TVM, and its first recipe joins them.
"""

from dataclasses import dataclass

from tvm import s_tir

from tunefleet.compiler.cuda.pipelines import recipe as shapes
from tunefleet.compiler.cuda.pipelines.recipe import Recipe, Unit, attention_layout
from tunefleet.search.choices import Chooser, ceil_div
from tunefleet.search.gpu import machine, pipeline_estimate, pipelines, threads
from tunefleet.search.gpu.pipelines import PipelinePlan
from tunefleet.search.gpu.products import BATCH, COLUMNS, DEPTH, ROWS, Product
from tunefleet.search.gpu.rows import RowStage

_WARP_ROWS = {Unit.FMA: [4, 8, 16, 32], Unit.MMA: [16, 32]}
_WARPS, _KEYS = [1, 2, 4, 8], [16, 32, 64, 128]
_LONGEST_HEAD, _MOST_RESIDENT = 256, 4
_INSTRUCTIONS_A_SCORE, _INSTRUCTIONS_A_ROW = 16, 30
_SOFTMAX = {"width": machine.WARP, "height": 1, "holds": 0}


def unit_for(scoring: Product, mixing: Product) -> Unit | None:
    """None unless both number their batches and their rows alike, and a head is short."""
    units = [pipelines.units_for(work)[:1] for work in (scoring, mixing)]
    scores, shares = scoring.block.writes[0], mixing.operands[0].read

    def places(work: Product, axes: tuple[int | None, ...], last: int) -> list[list[int]]:
        groups = (work.groups[group] for group in (BATCH, ROWS, last))
        return [[axes.index(axis) if axis in axes else -1 for axis in group] for group in groups]

    is_alike = scores.shape == shares.shape and (
        places(scoring, scores.plain, COLUMNS) == places(mixing, shares.plain, DEPTH)
    )
    is_short = max(scoring.sizes[DEPTH], mixing.sizes[COLUMNS]) <= _LONGEST_HEAD
    return units[0][0] if is_alike and is_short and units[0] == units[1] != [] else None


@dataclass
class AttentionStage:
    scoring: Product
    softmax: RowStage
    mixing: Product
    unit: Unit

    def decide(self, chooser: Chooser) -> "AttentionPlan":
        queries, keys = self.scoring.sizes[ROWS:DEPTH]
        rows = chooser.choose("warp_rows", pipelines.until_covered(_WARP_ROWS[self.unit], queries))
        warps = chooser.choose("warps", pipelines.until_covered(_WARPS, ceil_div(queries, rows)))
        at_once = chooser.choose("keys", pipelines.until_covered(_KEYS, keys))
        head, mixed = (
            ceil_div(size, shapes.FRAGMENT) * shapes.FRAGMENT
            for size in (self.scoring.sizes[DEPTH], self.mixing.sizes[COLUMNS])
        )
        first = self._recipe(self.scoring, rows, warps, at_once, head)
        plan = AttentionPlan(self, first, self._recipe(self.mixing, rows, warps, mixed, at_once))
        size = attention_layout(first, plan.second).size
        most = machine.resident_blocks(self.scoring.hardware, first.threads, plan.registers, size)
        most = max(1, min(most, _MOST_RESIDENT))
        resident = chooser.choose("resident", range(max(1, most - 1), most + 1))
        plan.first = first.model_copy(update={"attends": True, "resident_blocks": resident})
        return plan

    def _recipe(self, work: Product, rows: int, warps: int, columns: int, depth: int) -> Recipe:
        """A row's scores stay within a warp, in the same lanes for both products."""
        lies_so = work.operands[0].along == DEPTH
        staging = pipelines.AS_IT_LIES if lies_so else pipelines.TURNED_IN_REGISTERS
        left = pipelines.side_for(work, 0, rows, warps, depth, staging)
        right = pipelines.side_for(work, 1, columns, 1, depth, pipelines.AS_IT_LIES)
        return pipelines.recipe_for(work, self.unit, (left, right), depth)


@dataclass
class AttentionPlan:
    stage: AttentionStage
    first: Recipe
    second: Recipe

    @property
    def works(self) -> list[Product]:
        return [self.stage.scoring, self.stage.mixing]

    @property
    def registers(self) -> int:
        return self.first.sums + pipeline_estimate.registers_of(self.second) + 24

    def describe(self) -> tuple[float, dict[str, float]]:
        cycles, features = self._kernel().describe()
        features |= {"tile1": self.first.sides[0].tile, "tile2": self.first.sides[1].tile}
        return cycles, features | {"unit": 5 + self.stage.unit, "sums": self.first.sums}

    def _kernel(self) -> machine.Kernel:
        first, second, (scoring, mixing) = self.first, self.second, self.works
        (rows, keys), layout = first.sides, attention_layout(first, second)
        steps = ceil_div(keys.size, keys.tile)
        weighing = first.sums * _INSTRUCTIONS_A_SCORE + first.own_rows * _INSTRUCTIONS_A_ROW
        step = rows.warps * (weighing + second.sums) / machine.SCHEDULERS + sum(
            map(pipeline_estimate.step_cycles, self.works, (first, second))
        )
        allowed = machine.registers_for(scoring.hardware, first.threads * first.resident_blocks)
        outside = [*scoring.block.reads, mixing.operands[1].read, *mixing.block.writes]
        return machine.Kernel(
            scoring.hardware,
            blocks=first.batches * ceil_div(rows.size, rows.tile),
            threads=first.threads,
            registers=max(self.registers, min(allowed, self.registers + 40)),
            busy_cycles=steps * step,
            stalled_cycles=(steps + 2) * machine.MEMORY_LATENCY,
            loaded_bytes=steps * layout.stage,
            distinct_bytes=threads.distinct_bytes(outside),
            dynamic_shared_bytes=layout.size,
        )

    def apply(self, schedule: s_tir.Schedule) -> None:
        self._kernel().require_fit()
        PipelinePlan(self.stage.scoring, self.first).mark(schedule)
        self.stage.softmax.decide(Chooser.repeating(_SOFTMAX)).apply(schedule)
        PipelinePlan(self.stage.mixing, self.second).mark(schedule)
