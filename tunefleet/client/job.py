"""A job, as the Python client sees it."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from tunefleet.client import display
from tunefleet.client.attachment import Attachment
from tunefleet.client.following import follow
from tunefleet.core import model_files
from tunefleet.errors import BadInput, Conflict, JobFailed, suggest
from tunefleet.formats import exports, stock_files
from tunefleet.protocol.views import JobView, TaskView

if TYPE_CHECKING:
    from tvm import s_tir
    from tvm.runtime import Module
    from tvm.s_tir.meta_schedule.database import Database

    from tunefleet_runtime import Session


class Connected(Protocol):
    """A `Client`. A job keeps it, since its embedded cluster stops when it is collected."""

    @property
    def attachment(self) -> Attachment: ...


class Job:
    """Its results are the best so far, while it is still running."""

    def __init__(self, client: Connected, view: JobView) -> None:
        self.id = view.id
        self._client = client
        self._view = view

    def __repr__(self) -> str:
        return display.as_text(self._view)

    def status(self) -> JobView:
        """The job object of the HTTP API."""
        if not self._view.finished:
            self._view = self._client.attachment.call(lambda api: api.job(self.id))
        return self._view

    def wait(self, timeout: float | None = None, progress: bool = True) -> Self:
        """Raises `JobFailed`, or `TimeoutError`. After that or Ctrl-C, the job goes on."""
        cluster, limit_s = self._client.attachment, math.inf if timeout is None else timeout
        if progress:
            with display.Progress() as shown:
                self._view = follow(cluster, self.status(), shown.show, timeout_s=limit_s)
                shown.end_with(self._view)
        else:
            self._view = follow(cluster, self.status(), lambda _: None, timeout_s=limit_s)
        if self._view.error is not None:
            raise JobFailed(f"job {self.id} failed: {self._view.error.message}")
        return self

    def cancel(self) -> None:
        """What it has measured is kept."""
        self._view = self._client.attachment.call(lambda api: api.cancel(self.id))

    def export(self, folder: str | PathLike[str], overwrite: bool = False) -> Path:
        exports.check_folder(path := Path(folder), overwrite)
        self._fetch(path, "export the job to another folder")
        return path

    def module(self, task: str | None = None) -> Module:
        """The verified library of a task; by default the model's, or that of the only task."""
        import tvm

        is_model = task is None and self.status().model is not None
        file = model_files.STOCK_LIBRARY if is_model else self._task(task).file or ""
        with self._exported(file) as folder:
            if not (path := folder / file).is_file():
                is_built = (model := self._view.model) and model.latency_s and is_model
                remedy = ", as it is too large; use session()" if is_built else " yet; wait for it"
                raise Conflict(f"job {self.id} has no {file}{remedy}")
            return tvm.runtime.load_module(str(path))

    def session(self, threads: int | None = None) -> Session:
        """The checked model, with the calls of onnxruntime's `InferenceSession`."""
        from tunefleet_runtime import Session

        files = model_files.SESSION_LIBRARY, model_files.SESSION_WEIGHTS
        if any(task.target.get("kind") == "cuda" for task in self.status().tasks if task.target):
            files = model_files.GPU_PORTS, model_files.STOCK_LIBRARY
        with self._exported(*files) as folder:
            if not (folder / files[0]).is_file():
                raise Conflict(f"job {self.id} has no model that has been checked")
            return Session(folder, threads)

    def schedule(self, task: str | None = None) -> s_tir.Schedule:
        from tunefleet.client import records

        chosen = self._task(task)
        module = records.fetch_module(self._client.attachment.connection, chosen.workload or "")
        return records.best_schedule(self.database(), module, chosen.target)

    def database(self) -> Database:
        """A stock database, in memory, with each task's finalists."""
        from tunefleet.client import records

        with self._exported(stock_files.WORKLOADS, stock_files.RECORDS) as folder:
            return records.load_database(folder)

    def _task(self, name: str | None) -> TaskView:
        tasks = {task.name: task for task in self.status().tasks}
        contenders = [task for task in tasks.values() if task.chosen is not False]
        if name is None and len(contenders) > 1:
            raise BadInput(f"job {self.id} has several tasks; name one of {', '.join(tasks)}")
        if name is not None and name not in tasks:
            raise BadInput(f"job {self.id} has no task '{name}' ({suggest(name, tasks)})")
        task = next(iter(contenders), None) if name is None else tasks[name]
        if task is None or task.file is None:
            raise Conflict(
                f"job {self.id} is {self._view.state}, and has no verified kernel for it"
            )
        return task

    @contextmanager
    def _exported(self, *names: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            self._fetch(Path(folder), "free some space in TMPDIR", names)
            yield Path(folder)

    def _fetch(self, folder: Path, remedy: str, only: Sequence[str] = ()) -> None:
        self._client.attachment.call(lambda api: api.export_to(self.id, folder, remedy, only))
