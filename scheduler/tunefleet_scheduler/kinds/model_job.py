"""A job whose result is a model's library. Any other workloads in it are tuned as operators."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sqlalchemy.orm import Session

from tunefleet.core import model_files
from tunefleet.core.dtypes import Precision
from tunefleet.core.limits import MAX_STOCK_MODEL_BYTES, MODEL_COPIES
from tunefleet.core.model_program import Program
from tunefleet.protocol import steps
from tunefleet.protocol.views import JobError, LayerView, ModelView, TaskView
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import database_of
from tunefleet_db.files import Files
from tunefleet_db.model_folders import Lowered
from tunefleet_db.queries import job_models, jobs
from tunefleet_db.tables import Job, Link, Model
from tunefleet_scheduler.kinds import model_choices, model_phases, rivalry, verdict
from tunefleet_scheduler.kinds.interface import Exports, JobKind, effort, room_s
from tunefleet_scheduler.kinds.operator_job import OperatorJob

_WRITE_LIMIT_S = 600
_BEYOND_THE_BEST_RATE = 1.1
_BFLOAT16_HINT = (
    "This CPU has bfloat16: with --precision bf16, matmuls and convolutions would round their "
    "operands to 8 significant bits, and run up to twice as fast."
)


class ModelJob(JobKind):
    _subject, _first = "model", "a first library of its model"

    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        self._kernels = {link: name for name, link in model.links.items()}
        self._others = OperatorJob(job, [link for link in job.links if link not in self._kernels])
        self._racers: set[Link] | None = None

    def reuse(self, session: Session, earlier: Job) -> None:
        times_s = {link.task_id: link.playoff_s for link in earlier.links}
        for link in self._kernels:
            link.playoff_s = times_s.get(link.task_id)
        if earlier.model is not None:
            model_phases.adopt(session, self._model, earlier.model)

    def prepare(self, session: Session) -> None:
        """A model that cannot work fails here, before it has spent its budget."""
        job, model = self._job, self._model
        model_phases.settle_failure(session, model)
        if model.state == "failed":
            message = f"the {self._subject} was not exported: {model.error}"
            jobs.end(session, job, "failed", JobError(code="model_failed", message=message))
        elif job.stop_reason is None:
            model_phases.start(session, model)

    def needs_reference(self, link: Link) -> bool:
        """A short budget reaches few of the kernels, and must not go on the others' references."""
        return link not in self._kernels or link.trials_reserved > 0 or link.state != "searching"

    def gains(self, timed: Mapping[Link, float]) -> dict[Link, float]:
        """Only the sum counts. Where no limit is known, the best kernel's rate stands in."""
        flops = {link: link.task.workload.signature.flop_count for link in timed}
        best_rate = max((flops[link] / seconds for link, seconds in timed.items()), default=0) or 1
        gains, recipe = {}, self._model.recipe
        # To keep within `max_error`, a slower implementation may be the one that is used.
        needed = recipe.calls if recipe and self._job.spec.max_error else {}
        sure = {link: 1.0 for link in timed if link.kernel in needed}
        for link, chance in (rivalry.chances(timed) | sure).items():
            by_rate_s = timed[link] - flops[link] / (best_rate * _BEYOND_THE_BEST_RATE)
            to_save_s = room_s(link, timed[link]) or by_rate_s
            gains[link] = link.weight * to_save_s * chance / math.pow(effort(link), 1.5)
        return gains

    def skips_race(self, session: Session, link: Link) -> bool:
        if link not in self._kernels:
            return self._others.skips_race(session, link)
        if self._racers is None:
            self._racers = model_choices.worth_racing(session, self._model)
        return link not in self._racers

    def race_divisor(self, link: Link) -> int:
        """A model has dozens of races to run, and each decides only a small part of its time."""
        return 2 if link in self._kernels else self._others.race_divisor(link)

    def finish(self, session: Session) -> None:
        job, model = self._job, self._model
        groups = [*self._others.rivals, *model_choices.close_rivals(session, model)]
        if rivalry.playoffs_are_over(session, job, groups) and model_phases.finish(session, model):
            failures, notes = self._others.findings(session)
            failed = [failure.message for failure in failures]
            job.warnings = [*job.warnings, *failed, *self._notes(session), *notes]
            jobs.end(session, job, "succeeded")

    def phase(self) -> object:
        return self._model.state, self._job.device_class.described is None

    def is_answer(self) -> bool:
        """A kernel that cannot be tuned has its answer: the default."""
        is_spoilt = any(link.error and link.state != "failed" for link in self._kernels)
        return self._others.is_answer() and not is_spoilt

    def waiting_for(self) -> str | None:
        if self._model.draft is None:
            return None
        which = f"its {self._subject}" if self._model.draft.recipe.is_final else self._first
        return f"{which} to be built and checked"

    def annotate(self, tasks: Mapping[Link, TaskView]) -> None:
        self._others.annotate(tasks)
        if (recipe := self._model.recipe) is not None:
            for link, name in self._kernels.items():
                tasks[link].calls = recipe.calls.get(name, 0)

    def model_view(self) -> ModelView | None:
        ours_s, theirs_s = self._model.latency_s, self._model.onnxruntime_latency_s
        served = job_models.files_of(self._model, job_models.SERVED)
        return ModelView(
            latency_s=ours_s,
            onnxruntime_latency_s=theirs_s,
            speed_up=theirs_s / ours_s if ours_s and theirs_s else None,
            relative_error=self._model.relative_error,
            precision=self._precision(),
            layers=self._layers(),
            error=self._model.recipe.held_out_error if self._model.recipe else None,
            hint=_BFLOAT16_HINT if self._could_be_rounded() else None,
            phases_s=self._model.phases_s or None,
            has_profile=model_files.PROFILE in served if served else None,
        )

    def _precision(self) -> Precision | None:
        if (recipe := self._model.recipe) is None:
            return None
        is_rounded = self._model.plan.rounded_products(recipe.choices)
        return self._job.spec.precision if is_rounded else "model"

    def _layers(self) -> list[LayerView] | None:
        if (recipe := self._model.recipe) is None or self._job.spec.precision == "model":
            return None
        plan = self._model.plan
        return [
            LayerView(
                node=site.layer,
                kernel=chosen.kernel,
                precision=chosen.rounds_to if chosen.rounds else "model",
                error=chosen.error if plan.limit else None,
            )
            for site, chosen in zip(plan.sites, plan.chosen(recipe.choices), strict=True)
            if site.layer
        ]

    def _could_be_rounded(self) -> bool:
        job = self._job
        is_unasked = job.state == "succeeded" and job.spec.precision == "model"
        return is_unasked and self._model.plan.gains_from_bfloat16 and self._has_bfloat16()

    def _has_bfloat16(self) -> bool:
        hardware = self._job.device_class.described
        return hardware is not None and hardware.multiplies_bfloat16

    def exports(self, session: Session) -> Exports:
        model, served = self._model, job_models.files_of(self._model, job_models.SERVED)
        inputs = [
            a.model_dump(include={"name", "shape", "dtype"}) for a in model.signature.arguments
        ]
        lowered, files = Lowered.of(session, model), Files(database_of(session))
        if (program := Program.read(lowered.module_json)) is not None:
            for port, tensor in zip(inputs, program.main.parameters, strict=True):
                port["shape"] = program.ranges_of(tensor)
        libraries = {"file": model_files.STOCK_LIBRARY, "session": model_files.SESSION_LIBRARY}
        facts = {key: name if name in served else None for key, name in libraries.items()}
        exports = Exports(facts={"model": {**facts, "inputs": inputs}}, blobs=served)
        if (size := job_models.onnx_bytes(session, model)) > MAX_STOCK_MODEL_BYTES:
            return exports
        choices = (model.recipe or model_choices.recipe_for(session, model)).choices

        def write_lowered(child: Child, folder: Path) -> dict[str, Path]:
            choice = lowered.fetch(files, choices, folder)
            with child.with_room(MODEL_COPIES * size):
                path = child.run(steps.WRITE_LOWERED, choice, _WRITE_LIMIT_S)
            return {model_files.LOWERED: path} if path else {}

        return replace(exports, write=write_lowered)

    def _notes(self, session: Session) -> list[str]:
        """No kernel fails a model, but no miss is silent."""
        recipe, notes = self._model.recipe, []
        for link, name in self._kernels.items():
            was_tried = link.error or link.trials_reserved
            if was_tried and (failure := verdict.failure_of(session, link)):
                used = recipe is not None and name in recipe.calls
                notes.append(failure.message + "; the model has its default schedule" * used)
        guessed = [self._model.links[name] for name in recipe.guessed] if recipe else []
        if untried := [link for link in guessed if not link.trials_reserved]:
            notes.append(
                f"the budget did not reach {len(untried)} of the {self._subject}'s kernels, "
                f"which have the search's first guesses: {verdict.names_of(untried)}"
            )
        if recipe and recipe.failures:
            links = self._model.links
            shunned = verdict.listed([links[n].name if n in links else n for n in recipe.shunned])
            notes.append(
                f"the {self._subject} does without the schedules of {shunned}, "
                f"and may be slow, because with them {recipe.failures[0]}"
            )
        if self._precision() == "bf16" and not self._has_bfloat16():
            needed = "AVX512-BF16" if self._job.device_class.kind == "cpu" else "such tensor cores"
            notes.append(
                f"class {self._job.device_class.name} lacks {needed}, so bfloat16 makes the "
                "weights smaller but the arithmetic no faster; leave out --precision for speed"
            )
        notes += self._model.notes
        notes += verdict.disturbances(self._kernels)
        if self._model.disturbed:
            notes.append(
                "other work had the cores each time that the model was timed, so its time and "
                "onnxruntime's may both be too long; submit it again when the machine is quiet"
            )
        return notes
