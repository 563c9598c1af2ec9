"""A job whose result is a model's library. Any other workloads in it are tuned as operators."""

import math
from collections.abc import Mapping
from pathlib import Path

from sqlalchemy.orm import Session

from tunefleet.core.limits import MODEL_COPIES
from tunefleet.core.traces import TraceJson
from tunefleet.protocol import steps
from tunefleet.protocol.views import JobError, ModelView, TaskView
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import blobs, jobs
from tunefleet_db.tables import Job, Link, Model
from tunefleet_scheduler.kinds import model_phases, rivalry, verdict
from tunefleet_scheduler.kinds.interface import Exports, JobKind, effort
from tunefleet_scheduler.kinds.operator_job import OperatorJob

_MODEL_FILE, _LOWERED_FILE = "model.so", "lowered.json"
_WRITE_LIMIT_S = 600
_BEYOND_THE_BEST_RATE = 1.1


class ModelJob(JobKind):
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        self._kernels = {link: name for name, link in model.links.items()}
        self._others = OperatorJob(job, [link for link in job.links if link not in self._kernels])
        self._contenders: set[Link] | None = None

    def reuse(self, session: Session, earlier: Job) -> None:
        """The same kernels may have other weights, so the model is still built and checked."""

    def needs_reference(self, link: Link) -> bool:
        """A short budget reaches few of the kernels, and must not go on the others' references."""
        return link not in self._kernels or link.trials_reserved > 0 or link.state != "searching"

    def gains(self, timed: Mapping[Link, float]) -> dict[Link, float]:
        """Only the sum counts, and no kernel will compute much faster than the best one does."""
        flops = {link: link.task.workload.signature.flop_count for link in timed}
        best_rate = max((flops[link] / seconds for link, seconds in timed.items()), default=0) or 1
        gains = {}
        for link, chance in rivalry.chances(timed).items():
            room_s = timed[link] - flops[link] / (best_rate * _BEYOND_THE_BEST_RATE)
            gains[link] = link.weight * room_s * chance / math.pow(effort(link), 1.5)
        return gains

    def skips_race(self, session: Session, link: Link) -> bool:
        if link not in self._kernels:
            return self._others.skips_race(session, link)
        if self._contenders is None:
            self._contenders = model_phases.contenders(session, self._model)
        return link not in self._contenders

    def race_divisor(self, link: Link) -> int:
        """A model has dozens of races to run, and each decides only a small part of its time."""
        return 2 if link in self._kernels else self._others.race_divisor(link)

    def finish(self, session: Session) -> None:
        """Its kernels have no playoffs, since it chooses among them with their layouts' costs."""
        job, model = self._job, self._model
        if not (self._others.playoffs_are_over(session) and model_phases.advance(session, model)):
            return
        failures, notes = self._others.findings(session)
        failed = [failure.message for failure in failures]
        job.warnings = [*job.warnings, *failed, *self._notes(session), *notes]
        if model.state == "failed":
            message = f"the model was not exported: {model.error}"
            jobs.end(session, job, "failed", JobError(code="model_failed", message=message))
        else:
            jobs.end(session, job, "succeeded")

    def phase(self) -> object:
        return self._model.state, self._job.device_class.described is None

    def awaiting_first_guesses(self) -> list[Link]:
        return model_phases.untried(self._model) if self._model.state == "starting" else []

    def take_first_guesses(self, session: Session, traces: Mapping[int, TraceJson]) -> None:
        starters = {
            name: traces[link.id] for link, name in self._kernels.items() if link.id in traces
        }
        model_phases.store_starters(session, self._model, starters)

    def is_answer(self) -> bool:
        """A kernel that cannot be tuned has its answer: the default."""
        is_spoilt = any(link.error and link.state != "failed" for link in self._kernels)
        return self._others.is_answer() and not is_spoilt

    def waiting_for(self) -> str | None:
        return None if self._model.state == "tuning" else "its model to be built and checked"

    def annotate(self, tasks: Mapping[Link, TaskView]) -> None:
        self._others.annotate(tasks)
        if (recipe := self._model.recipe) is not None:
            for link, name in self._kernels.items():
                tasks[link].calls = recipe.calls.get(name, 0)

    def model_view(self) -> ModelView | None:
        ours_s, theirs_s = self._model.latency_s, self._model.onnxruntime_latency_s
        return ModelView(
            latency_s=ours_s,
            onnxruntime_latency_s=theirs_s,
            speed_up=theirs_s / ours_s if ours_s and theirs_s else None,
            relative_error=self._model.relative_error,
        )

    def exports(self, session: Session) -> Exports:
        model, files = self._model, {}
        if model.state == "checked" and model.library_blob:
            files[_MODEL_FILE] = model.library_blob
        recipe = model.recipe or model_phases.draft_recipe(session, model)
        choice = steps.ModelChoice(
            blobs.get(session, model.module_blob), model.plan, recipe.choices
        )

        def write_lowered(child: Child, folder: Path) -> dict[str, Path]:
            with child.with_room(MODEL_COPIES * len(choice.module_json)):
                lowered = child.run(steps.WRITE_LOWERED, choice, _WRITE_LIMIT_S)
            (folder / _LOWERED_FILE).write_bytes(lowered)
            return {_LOWERED_FILE: folder / _LOWERED_FILE}

        inputs = [
            a.model_dump(include={"name", "shape", "dtype"}) for a in model.signature.arguments
        ]
        facts: dict[str, object] = {"file": _MODEL_FILE if files else None, "inputs": inputs}
        return Exports(facts={"model": facts}, write=write_lowered, blobs=files)

    def _notes(self, session: Session) -> list[str]:
        """No kernel fails a model, but no miss is silent."""
        recipe, notes = self._model.recipe, []
        for link, name in self._kernels.items():
            was_tried = link.error or link.trials_reserved
            if was_tried and (failure := verdict.failure_of(session, link)):
                used = recipe is not None and name in recipe.calls
                notes.append(failure.message + "; the model has its default schedule" * used)
        if untried := model_phases.untried(self._model):
            notes.append(
                f"the budget did not reach {len(untried)} of the model's kernels, which have "
                f"default schedules: {verdict.names_of(untried)}"
            )
        notes += verdict.disturbances(self._kernels)
        if self._model.disturbed:
            notes.append(
                "other work had the cores each time that the model was timed, so its time and "
                "onnxruntime's may both be too long; submit it again when the machine is quiet"
            )
        return notes
