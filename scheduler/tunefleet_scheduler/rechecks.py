"""Has the stored trials that passed a weaker check than today's verified again, by a race."""

import secrets
import time
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy.orm import Session

from tunefleet.protocol.spec import JobSpec, WorkloadSpec
from tunefleet_db.engine import Database
from tunefleet_db.queries import jobs, records, standings, trials, workers
from tunefleet_db.queries.standings import Standing
from tunefleet_db.tables import Job, JobPlugin, Link, Task

_JOB_NAME = "verify stored kernels again"
_QUESTION = "recheck"
"""In place of the hash that other jobs have there."""
_WAIT_S, _POLL_S = 120, 0.2


def order(session: Session) -> None:
    """One job, once, for each group of such tasks that can share one. It searches nothing."""
    weak = trials.weakly_verified_tasks(session)
    served = standings.of_tasks(session, weak, standings.Terms(), 1)
    groups: dict[object, list[tuple[Task, Job | None]]] = defaultdict(list)
    for task in (session.get_one(Task, n) for n in sorted(weak) if not served[n]):
        latest = link.job if (link := records.latest_link(session, task)) else None
        # Without its last job, its plugins are gone.
        if (latest is None and task.workload.plugin_set) or (
            latest and latest.task_set == _QUESTION
        ):
            continue
        tolerance = (latest.rtol, latest.atol) if latest else (None, 0)
        groups[task.class_name, task.workload.plugin_set, tolerance].append((task, latest))
    for group in groups.values():
        session.add(_job_for(session, [task for task, _ in group], group[0][1]))


def warnings(session: Session, ranked: Mapping[Link, list[Standing]]) -> list[str]:
    """For the links of a job, given their standings."""
    return [
        f"{link.name}: its kernels passed an older, weaker check, and are not served until they "
        f"pass today's; see the job '{_JOB_NAME}', which `tunefleet up` starts, or tune it again"
        for link in _held_back(session, ranked)
    ]


def await_for(database: Database, job_id: str) -> None:
    """Wait, for a while, if this job's kernels are being verified just now."""
    deadline = time.monotonic() + _WAIT_S
    while time.monotonic() < deadline:
        with database.read() as session:
            job = jobs.find(session, job_id)
            held_back = _held_back(session, standings.of_links(session, job.links))
            links = (records.latest_link(session, link.task) for link in held_back)
            is_due = any(
                k and (k.job.task_set != _QUESTION or not k.job.finished_at) for k in links
            )
            if not (is_due and workers.live_slots(session)[job.queue("measure")]):
                return
        time.sleep(_POLL_S)


def _held_back(session: Session, ranked: Mapping[Link, list[Standing]]) -> list[Link]:
    """A default is verified again first, and does not make up for them until they have raced."""
    empty = [
        link
        for link, found in ranked.items()
        if link.state == "done"
        if all(each.trial.origin == "default" and each.spread is None for each in found)
    ]
    weak = trials.weakly_verified_tasks(session, [link.task_id for link in empty])
    return [link for link in empty if link.task_id in weak]


def _job_for(session: Session, tasks: list[Task], like: Job | None) -> Job:
    names = [records.name_of(session, task) for task in tasks]
    links = [
        Link(
            task=task,
            name=name if names.count(name) == 1 else f"{name}_{task.id}",
            weight=1,
            alternatives=number,
            argument_names=[argument.name for argument in task.workload.signature.arguments],
            own_traces=[],
        )
        for number, (task, name) in enumerate(zip(tasks, names, strict=True))
    ]
    workloads = [WorkloadSpec(ir_json="stored")]
    spec = JobSpec.model_validate({"workloads": workloads, "search": False, "reuse": False})
    limits = like or spec
    plugins = like.plugins if like else []
    return Job(
        id=secrets.token_hex(6),
        name=_JOB_NAME,
        spec=spec,
        task_set=_QUESTION,
        priority=0,
        rtol=like and like.rtol,
        atol=like.atol if like else 0,
        build_timeout_s=limits.build_timeout_s,
        run_timeout_s=limits.run_timeout_s,
        plugins=[JobPlugin(position=p.position, name=p.name, blob=p.blob) for p in plugins],
        links=links,
    )
