"""Whether a task is what the words of a search ask for. Each must match a whole size or a word."""

import re
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.protocol.spec import WorkloadSpec
from tunefleet_db.tables import Job, Link, Task

_SHAPE = re.compile(r"[0-9]+(x[0-9]+)*")


class Words:
    def __init__(self, session: Session, search: str) -> None:
        tight = re.sub(r"\s*=\s*|(?<=[0-9])\s*[×x*]\s*(?=[0-9])", _sign, search.lower())
        self._session, self._words = session, tight.replace(",", " ").replace(":", " ").split()
        self._workloads: dict[str, list[WorkloadSpec]] = {}

    def match(self, task: Task) -> bool:
        if not self._words:
            return True
        query = select(Link.name, Link.kernel, Job.id, Job.name).join(Job)
        links = self._session.execute(query.where(Link.task_id == task.id)).all()
        return all(self._has(word, task, links) for word in self._words)

    def _has(
        self, word: str, task: Task, links: Sequence[tuple[str, str | None, str, str]]
    ) -> bool:
        arguments = task.workload.signature.arguments
        if _SHAPE.fullmatch(word):
            shapes = ("x".join(map(str, each.shape)) for each in arguments)
            is_a_size = any(f"x{word}x" in f"x{shape}x" for shape in shapes)
            return is_a_size or any(
                word in job_name.lower().split() for *_, job_name in links if "x" not in word
            )
        if "=" in word:
            return any(word in self._settings(task, name, job) for name, _, job, _ in links)
        start = re.compile(rf"(?<![^\W_]){re.escape(word)}" + r"(?![0-9])" * word[-1].isdigit())
        own = (task.name or "", task.class_name, *(each.dtype for each in arguments))
        names = (text for name, _, job, job_name in links for text in (name, job, job_name))
        models = (w.filename or "" for _, kernel, job, _ in links if kernel for w in self._of(job))
        return any(start.search(text.lower()) for texts in (own, names, models) for text in texts)

    def _settings(self, task: Task, link_name: str, job_id: str) -> Iterator[str]:
        """Such as `m=128`. Where a job repeats an operator, its tasks' names have them."""
        sizes = {size for each in task.workload.signature.arguments for size in each.shape}
        workloads = self._of(job_id)
        for workload in workloads:
            stem = workload.name or workload.op or ""
            details = (
                f"_{name}{value}_" in f"{link_name}_" for name, value in workload.params.items()
            )
            if (
                len(workloads) == 1
                or link_name == stem
                or (link_name.startswith(stem) and all(details))
            ):
                values = [*workload.params.items(), ("dtype", workload.dtype)]
                lists = ((name, x) for name, x in workload.dims.items() if isinstance(x, list))
                values += [(name, size) for name, each in lists for size in each if size in sizes]
                yield from (f"{name}={value}".lower() for name, value in values)

    def _of(self, job_id: str) -> list[WorkloadSpec]:
        if job_id not in self._workloads:
            spec = self._session.execute(select(Job.spec).filter_by(id=job_id)).scalar_one()
            self._workloads[job_id] = spec.workloads
        return self._workloads[job_id]


def _sign(match: re.Match[str]) -> str:
    return "=" if "=" in match[0] else "x"
