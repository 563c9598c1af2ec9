"""A cluster to break, on servers of its own, and what must hold however it is broken.

`up` restarts the services that are killed. A second scheduler and a second measure worker, started
singly, are never harmed.
"""

import itertools
import os
import random
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support import servers
from tests.support.program import Site, matmul, still_running, warnings_of
from tests.support.waiting import wait_for

LEASE_S = 4
BUDGET = 36


class Rig:
    def __init__(self, folder, stack, seed, lease_s):
        self.rng = random.Random(seed)
        self.stack = stack
        self.postgres = stack.enter_context(servers.postgres())
        self.redis = stack.enter_context(servers.redis())
        self.database_url = self.postgres.create_database("chaos")
        urls = {"database_url": self.database_url, "broker_url": self.redis.url}
        self.site = Site(folder, lease_s=lease_s, **urls)
        self.seen, self.jobs, self.stored = set(), [], set()
        self._sizes = itertools.count(24)
        self.services = stack.enter_context(ExitStack())
        self.spares = [self.start("scheduler"), self.start("worker", "measure")]
        self.start_cluster()
        wait_for(lambda: len(self.query("SELECT id FROM workers")) == 3, "the spare worker")

    def start(self, *arguments, **environment):
        return self.services.enter_context(self.site.start(*arguments, **environment))

    def start_cluster(self):
        self.cluster = self.services.enter_context(self.site.up())

    def query(self, statement, *values):
        with psycopg.connect(self.database_url) as connection:
            return connection.execute(statement, values).fetchall()

    def service(self, module):
        """The main process of one of `up`'s services."""

        def find():
            for process in psutil.Process(self.cluster.process.pid).children():
                with suppress(psutil.NoSuchProcess, OSError):
                    # Its launcher has the same command line, but prints to a pipe.
                    is_launcher = Path(f"/proc/{process.pid}/fd/1").is_fifo()
                    leads = os.getsid(process.pid) == process.pid
                    if module in process.cmdline() and leads and not is_launcher:
                        return process
            return None

        return wait_for(find, module)

    def claims_of(self, process):
        return self.query(
            "SELECT b.id, b.attempt FROM batches b JOIN workers w ON w.id = b.worker_id"
            " WHERE w.pid = %s",
            process.pid,
        )

    def keep_busy(self):
        """Returns true, to be used in a condition."""
        wanting = "SELECT id FROM jobs WHERE finished_at IS NULL AND trials_reserved < trial_budget"
        if not self.query(wanting):
            wait_for(self.cluster.is_ready, "the API")
            # In small batches, so that few trials are in flight ahead of those that are awaited.
            workload = matmul(32, 32, next(self._sizes))
            self.jobs.append(self.cluster.submit(workload, trials=BUDGET, batch_size=3))
        return True

    def wait_for_new_results(self):
        """Of trials that are proposed from now on, by a trained model."""
        ((latest,),) = self.query("SELECT coalesce(max(id), 0) FROM trials")
        new = "SELECT id FROM trials WHERE id > %s AND outcome = 'ok' AND predicted_s IS NOT NULL"
        wait_for(lambda: self.query(new, latest) or not self.keep_busy(), "new results")

    def check_nothing_is_lost(self):
        stored = {
            *self.query("SELECT measurements::text FROM measurements"),
            *self.query(
                "SELECT id, trace_hash, outcome, latency_s, anchor_ratio FROM trials"
                " WHERE outcome IS NOT NULL"
            ),
        }
        assert stored >= self.stored
        self.stored = stored
        for root in (self.cluster.process, *self.spares):
            self.seen.update(psutil.Process(root.pid).children(recursive=True))

    def check_all_jobs_end_well(self):
        wait_for(self.cluster.is_ready, "the API")
        for job in map(self.cluster.wait, self.jobs):
            ended = job["state"], job["stop_reason"], job["trials"], warnings_of(job)
            assert ended == ("succeeded", "trials", BUDGET, []), job
            assert job["tasks"][0]["outcomes"]["ok"] == BUDGET, job
        self.check_nothing_is_lost()
        measured = (
            "SELECT count(*), count(DISTINCT trial_id) FROM measurements WHERE kind = 'trials'"
        )
        spent = BUDGET * len(self.jobs)
        assert self.query(measured) == [(spent, spent)]
        assert self.query("SELECT sum(value) FROM tallies WHERE name = 'trials'") == [(spent,)]
        untrained_again = (
            "SELECT later.id FROM trials later JOIN trials earlier USING (task_id, space) WHERE"
            " later.id > earlier.id AND later.predicted_s IS NULL AND earlier.predicted_s > 0"
        )
        orphans = (
            "SELECT key FROM blobs EXCEPT SELECT binary_blob FROM trials"
            " EXCEPT SELECT reference_blob FROM tasks"
        )
        left_open = "SELECT id FROM batches WHERE finished_at IS NULL"
        assert [self.query(q) for q in (untrained_again, orphans, left_open)] == [[], [], []]


@contextmanager
def running(folder, seed, lease_s=LEASE_S):
    with ExitStack() as stack:
        rig = Rig(folder, stack, seed, lease_s)
        yield rig
        rig.services.close()
        wait_for(lambda: not still_running(rig.seen), "every process to end")
    for log in folder.glob("*.log"):
        assert servers.PASSWORD not in log.read_text()
        assert rig.cluster.token not in log.read_text()
