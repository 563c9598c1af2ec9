"""`make chaos`, the long form. CHAOS_SEED chooses the faults, though not their timing."""

import math
import os
import time

from tests.chaos import faults
from tests.chaos.faults import FAULTS, strike
from tests.chaos.glitches import GLITCHES
from tests.chaos.rig import running
from tests.support import kernels
from tests.support.program import matmul
from tests.support.waiting import wait_for
from tunefleet.service.launch import Service
from tunefleet.service.settings import Settings
from tunefleet_db.queries.losses import LOSSES_TO_SPLIT, MAX_LOSSES

SEED = int(os.environ.get("CHAOS_SEED", "1"))
COUNT = int(os.environ.get("CHAOS_FAULTS", "1000"))
GLITCHES_PER_ROUND = 9

KILLING_LINKER = """#!/bin/sh
for file; do
  [ -f "$file" ] && grep -q kills_its_worker "$file" && kill -9 "$(cat {worker})" && sleep 60
done
exec g++ "$@"
"""


def test_many_faults_at_random(tmp_path):
    """Each round is one fault, and glitches that strike while the cluster recovers from it."""
    with running(tmp_path, SEED) as rig:
        rounds, kinds = math.ceil(COUNT / (1 + GLITCHES_PER_ROUND)), list(FAULTS)
        slow = rig.rng.sample(kinds * math.ceil(rounds / len(kinds)), rounds)
        plan = [[name, *rig.rng.choices(list(GLITCHES), k=GLITCHES_PER_ROUND)] for name in slow]
        counts = strike(rig, plan)
    for name, count in counts.most_common():
        print(f"{count:4} {name.replace('_', ' ')}")
    print(f"{counts.total()} faults in {len(rig.jobs)} jobs, and nothing lost or doubled.")


def test_a_frozen_workers_batch_is_done_by_another_with_the_default_lease(tmp_path):
    moved = "SELECT id FROM batches WHERE id = %s AND attempt > %s"
    with running(tmp_path, SEED, Settings().lease_s) as rig:
        with faults.frozen_in_a_batch(rig, Service.MEASURE) as (_, claim):
            started = time.monotonic()
            wait_for(lambda: rig.query(moved, *claim), "another worker's claim")
            print(f"Another worker had the batch after {time.monotonic() - started:.1f} s.")
        rig.check_all_jobs_end_well()


def test_a_trial_that_kills_each_worker_that_builds_it_fails_alone(site):
    def trace_with(symbol):
        def write(schedule):
            loop = schedule.get_loops(schedule.get_sblock("C"))[0]
            schedule.annotate(loop, "pragma_import_llvm", f"@{symbol} = global i8 0")

        return kernels.trace_of(kernels.parse_operator("matmul:m=8,n=8,k=8"), write)

    linker, pid_file = site.folder / "linker", site.folder / "worker.pid"
    linker.write_text(KILLING_LINKER.format(worker=pid_file))
    linker.chmod(0o755)
    traces = [trace_with(symbol) for symbol in ("first", "kills_its_worker", "third")]
    with site.up("--build-workers", 0) as cluster:
        job_id, deaths = cluster.submit(matmul(8, 8, 8, traces=traces), trials=3), 0
        while not cluster.job(job_id)["finished_at"]:
            with site.start("worker", "build", CXX=str(linker)) as worker:
                pid_file.write_text(str(worker.pid))
                wait_for(lambda: worker.poll() or cluster.job(job_id)["finished_at"], "an end")
                deaths += worker.poll() == -9
        trials = cluster.trials(job_id)

    assert [trial["outcome"] for trial in trials] == ["ok", "build_error", "ok"]
    assert f"lost {MAX_LOSSES} times" in trials[1]["error"]
    # More if some came within a lease of the scheduler's start, when no batch is blamed.
    assert deaths >= LOSSES_TO_SPLIT + MAX_LOSSES
