"""Stock MetaSchedule's rules, for functions that the device's space does not recognise."""

import math

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule

from tunefleet.compiler.traces import skip_intrinsics_import
from tunefleet.kernel import Hardware
from tunefleet_scheduler.search.choices import Candidate, Chooser, Decisions, divisors

_COMPUTE_LOCATIONS = range(10)
_FIRST_LOCATION = -2
"""Stock numbers `inline` -2, `root` -1, and the consumer's loops from 0."""


class StockSpace:
    name = "stock/1"

    def __init__(self, module: tvm.IRModule, hardware: Hardware) -> None:
        skip_intrinsics_import()
        self._module = module
        kind = hardware.target["kind"]
        self._postprocs = meta_schedule.Postproc.create(kind)
        self._context = meta_schedule.TuneContext(
            module,
            target=hardware.target,
            space_generator=meta_schedule.space_generator.PostOrderApply(
                sch_rules=meta_schedule.ScheduleRule.create(kind),
                postprocs=self._postprocs,
                mutator_probs={},
            ),
            rand_state=1,
            num_threads=1,
        )
        self._sketches = [s.trace.simplified(True) for s in self._context.generate_design_space()]
        self._questions = [_questions(sketch) for sketch in self._sketches]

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
