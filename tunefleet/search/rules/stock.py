"""Stock MetaSchedule's rules, for functions that the device's space does not recognise."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule

from tunefleet.compiler import traces
from tunefleet.compiler.patches.intrinsics_package import skip_intrinsics_import
from tunefleet.core.hardware import Hardware
from tunefleet.core.traces import TraceJson
from tunefleet.search.choices import Candidate, Chooser, Decisions, divisors

_COMPUTE_LOCATIONS = range(10)
_FIRST_LOCATION = -2
"""Stock numbers `inline` -2, `root` -1, and the consumer's loops from 0."""


class StockSpace:
    name = "stock/1"

    def __init__(
        self,
        module: tvm.IRModule,
        hardware: Hardware,
        sketches: Sequence[s_tir.Trace] | None = None,
        last_postprocs: Sequence[Any] = (),
    ) -> None:
        self._module = module
        # It initialises the postprocessors, which go on referring to it.
        self._context = tune_context(module, hardware, last_postprocs=last_postprocs)
        self._postprocs = self._context.space_generator.postprocs
        self._sketches = sketches_of(self._context) if sketches is None else sketches
        self._questions = [_questions(sketch) for sketch in self._sketches]

    def locate(self, trace: TraceJson) -> Candidate | None:
        """The candidate with a trace's decisions, if the same rules wrote it."""
        try:
            given = traces.replay(self._module, trace).trace.simplified(True)
            sketch = [_outline(each) for each in self._sketches].index(_outline(given))
        except Exception:
            return None
        decisions = {"sketch": sketch}
        for position, (kind, _) in self._questions[sketch].items():
            name, answer = f"{sketch}.{position}", given.get_decision(given.insts[position])
            if kind == "SamplePerfectTile":
                decisions |= {f"{name}.{level}": int(size) for level, size in enumerate(answer)}
            else:
                decisions[name] = int(answer) - _FIRST_LOCATION * (kind == "SampleComputeLocation")
        return self.candidate(Chooser.repeating(decisions))

    def candidate(self, chooser: Chooser) -> Candidate:
        sketch = chooser.choose("sketch", range(len(self._sketches)))
        answers = self._answer(sketch, chooser)
        features = {"sketch": float(sketch)}
        for position, answer in answers.items():
            values = answer if isinstance(answer, list) else [answer]
            features |= {f"{position}.{n}": value for n, value in enumerate(values)}
            if len(values) > 2:
                features[f"{position}.inner"] = math.prod(values[-2:])
        tiles = [answer for answer in answers.values() if isinstance(answer, list)]
        features |= _tile_features([tile for tile in tiles if len(tile) > 2])
        return Candidate(chooser.decisions, chooser.options, 1.0, features)

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        sketch = candidate.decisions.get("sketch", 0)
        answers = self._answer(sketch, Chooser.repeating(candidate.decisions))
        instructions = self._sketches[sketch].insts
        trace = s_tir.Trace(instructions, {instructions[n]: a for n, a in answers.items()})
        schedule = s_tir.Schedule(self._module, seed=1, error_render_level="fast")
        trace.apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        if not all(postproc.apply(schedule) for postproc in self._postprocs):
            raise ValueError("stock's checks refuse this schedule")
        return schedule

    def _answer(self, sketch: int, chooser: Chooser) -> dict[int, int | list[int]]:
        """A decision for each sampling instruction, by its position in the trace."""
        answers: dict[int, int | list[int]] = {}
        for position, (kind, facts) in self._questions[sketch].items():
            name = f"{sketch}.{position}"
            if kind == "SampleCategorical":
                answers[position] = chooser.choose(name, range(facts["count"]))
            elif kind == "SampleComputeLocation":
                answers[position] = chooser.choose(name, _COMPUTE_LOCATIONS) + _FIRST_LOCATION
            else:
                extent, limit = facts["extent"], facts["innermost"]
                factors: list[int] = []
                for level in range(facts["count"] - 1, 0, -1):
                    options = divisors(extent, limit if limit > 0 and not factors else None)
                    factors.append(chooser.choose(f"{name}.{level}", options))
                    extent //= factors[-1]
                answers[position] = [extent, *reversed(factors)]
        return answers


def tune_context(
    module: tvm.IRModule,
    hardware: Hardware,
    first_rules: Sequence[Any] = (),
    last_postprocs: Sequence[Any] = (),
) -> meta_schedule.TuneContext:
    skip_intrinsics_import()
    kind = hardware.target["kind"]
    generator = meta_schedule.space_generator.PostOrderApply(
        sch_rules=[*first_rules, *meta_schedule.ScheduleRule.create(kind)],
        postprocs=[*meta_schedule.Postproc.create(kind), *last_postprocs],
        mutator_probs={},
    )
    return meta_schedule.TuneContext(
        module, target=hardware.target, space_generator=generator, rand_state=1, num_threads=1
    )


def sketches_of(context: meta_schedule.TuneContext) -> list[s_tir.Trace]:
    return [schedule.trace.simplified(True) for schedule in context.generate_design_space()]


def _outline(trace: s_tir.Trace) -> list[str]:
    """Sketches may differ only in which loop an instruction is given."""
    instructions = traces.encode(trace)[0]
    return [
        str([kind, [x for x in inputs if isinstance(x, str)]]) for kind, inputs, *_ in instructions
    ]


def _tile_features(spatial_tiles: list[list[int]]) -> dict[str, float]:
    """Sizes across all the axes, which mean the same in every sketch."""
    if not spatial_tiles:
        return {}
    levels = zip(*(reversed(tile) for tile in spatial_tiles), strict=False)
    features = {f"level{n}": float(math.prod(sizes)) for n, sizes in enumerate(levels)}
    innermost = spatial_tiles[-1][-1]
    return features | {"vector": innermost, "vector_alignment": innermost & -innermost}


def _questions(sketch: s_tir.Trace) -> dict[int, tuple[str, Decisions]]:
    questions = {}
    for position, instruction in enumerate(sketch.insts):
        kind, attributes = str(instruction.kind.name), instruction.attrs
        if kind == "SampleCategorical":
            questions[position] = kind, {"count": len(attributes[0])}
        elif kind == "SampleComputeLocation":
            questions[position] = kind, {}
        elif kind == "SamplePerfectTile":
            extent = math.prod(int(factor) for factor in sketch.get_decision(instruction))
            facts = {"count": int(attributes[0]), "innermost": int(attributes[1]), "extent": extent}
            if extent > 0:
                questions[position] = kind, facts
    return questions
