"""A job whose result is one kernel for ranges of sizes. It is built and checked as a model is."""

from collections.abc import Mapping

from sqlalchemy.orm import Session

from tunefleet.core import ranged_functions
from tunefleet.core.ranged_functions import RangedFunction
from tunefleet.protocol.views import ModelView, TaskView
from tunefleet_db.queries import blobs, job_models
from tunefleet_db.tables import Link
from tunefleet_scheduler.kinds.interface import Exports
from tunefleet_scheduler.kinds.model_job import ModelJob


class RangedJob(ModelJob):
    _subject, _first = "library", "a first library"

    def gains(self, timed: Mapping[Link, float]) -> dict[Link, float]:
        return self._others.gains(timed)

    def annotate(self, tasks: Mapping[Link, TaskView]) -> None:
        self._others.annotate(tasks)
        for link in self._kernels:
            tasks[link].file = self._file if self._model.recipe else None

    def model_view(self) -> ModelView | None:
        return None

    def exports(self, session: Session) -> Exports:
        stored = RangedFunction.model_validate_json(blobs.get(session, self._model.module_blob))
        ranges = zip(stored.size_names, stored.function.ranges, strict=True)
        served = job_models.files_of(self._model, job_models.SERVED)
        return Exports(
            facts={"ranges": {name: span.model_dump() for name, span in ranges}},
            blobs={self._file: served[ranged_functions.LIBRARY]} if served else {},
            replaces=frozenset(self._kernels),
        )

    @property
    def _file(self) -> str:
        return f"{self._model.links[ranged_functions.USUAL_TWIN].name}.so"
