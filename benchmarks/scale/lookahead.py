"""What a kernel loses because many devices need trials before the earlier ones' results are in."""

import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import interleave
from benchmarks.scale.cluster import Cluster, running
from tunefleet.formats.exports import write_export
from tunefleet.protocol.spec import DEFAULT_TRIALS_PER_TASK
from tunefleet.service.launch import Launch
from tunefleet_db.queries import workers
from tunefleet_workers.consumer import new_worker

_DAY_S = 24 * 3600
_KNOWN = """
    SELECT avg((SELECT count(*) FROM trials earlier WHERE earlier.finished_at < batches.created_at))
    FROM trials JOIN batches ON batches.id = trials.batch_id
"""


@dataclass(frozen=True)
class Tuned:
    export: Path
    known: float
    """How many results were in when a trial was chosen, on average."""


def speed(operator: str, ours: Tuned, theirs: Tuned) -> float:
    contenders = {
        "ours": ["export", str(ours.export)],
        "theirs": ["export", str(theirs.export)],
    }
    samples = interleave.interleave(operator, contenders)
    return interleave.speed(samples["ours"], samples["theirs"])


def tune(folder: Path, operator: str, devices: int) -> Tuned:
    """As if the cluster had that many devices, each with a build slot."""
    with running(folder) as cluster:
        cluster.start_real_services()
        _feign_workers(cluster, devices - 1)
        job_id = cluster.submit(operator, trials=DEFAULT_TRIALS_PER_TASK)
        while (job := cluster.api.job(job_id)).finished_at is None:
            time.sleep(2)
        if job.state != "succeeded" or job.tasks[0].outcomes["ok"] < job.trials:
            raise RuntimeError(f"not all of {operator}'s trials were right; see {folder}")
        write_export(cluster.api.export(job_id), folder / "out")
        return Tuned(folder / "out", float(cluster.value(_KNOWN)))


def _feign_workers(cluster: Cluster, slots: int) -> None:
    """The scheduler plans for them, and the real builder and device do their share of the work."""
    with cluster.database.write() as session:
        for real in workers.live(session):
            workers.beat(session, new_worker(Launch(), real.stage, real.queues, slots), _DAY_S)
