"""Keeps a cluster on PostgreSQL at work, and checks what must hold however it is broken."""

import itertools

import psycopg

from tests.support.program import matmul, warnings_of
from tests.support.waiting import wait_for

BUDGET = 36


class Audit:
    """A subclass sets `cluster` and `database_url`."""

    def __init__(self):
        self.jobs, self.stored = [], set()
        self._sizes = itertools.count(24)

    def query(self, statement, *values):
        with psycopg.connect(self.database_url) as connection:
            return connection.execute(statement, values).fetchall()

    def keep_busy(self):
        """Returns true, to be used in a condition."""
        wanting = "SELECT id FROM jobs WHERE finished_at IS NULL AND trials_reserved < trial_budget"
        if not self.query(f"{wanting} AND id = ANY(%s)", self.jobs):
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
        ((spent,),) = self.query("SELECT sum(trials_reserved) FROM jobs")
        assert self.query(measured) == [(spent, spent)]
        metrics = self.cluster.metrics()
        assert sum(n for key, n in metrics.items() if key[0].endswith("trials_total")) == spent
        untrained_again = (
            "SELECT later.id FROM trials later JOIN trials earlier USING (task_id, space) WHERE"
            " later.id > earlier.id AND later.predicted_s IS NULL AND earlier.predicted_s > 0"
        )
        orphans = (
            "SELECT key FROM blobs EXCEPT SELECT binary_blob FROM trials"
            " EXCEPT SELECT reference_blob FROM tasks EXCEPT SELECT blob FROM model_files"
            " EXCEPT SELECT unnest(ARRAY[onnx_blob, inputs_blob, module_blob, library_blob])"
            " FROM models"
        )
        left_open = "SELECT id FROM batches WHERE finished_at IS NULL"
        assert [self.query(q) for q in (untrained_again, orphans, left_open)] == [[], [], []]
