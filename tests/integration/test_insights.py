"""A job's plots, from its rows."""

import random
from datetime import timedelta

import pytest
from sqlalchemy import insert

from tests.support import rows
from tunefleet_db.queries import jobs, pruning, tallies
from tunefleet_db.tables import Link, Trial
from tunefleet_scheduler.api import insights


@pytest.mark.slow
def test_a_long_job_keeps_its_records_and_outliers_in_far_fewer_dots(database):
    link_id, rng = rows.add_job(database), random.Random(0)
    rows.measure(database, link_id, [rows.trial(0)], lambda _, trial: rows.timed(trial, 1.0))
    ratios = [rng.uniform(1.5, 2) for _ in range(20_000)]
    ratios[5_000], ratios[9_000], ratios[15_000] = 0.5, 40, 0.25
    with database.write() as session:
        link = session.get_one(Link, link_id)
        shared = {"task_id": link.task_id, "link_id": link_id, "origin": "search", "trace": []}
        shared |= {"outcome": "ok", "relative_error": 0}
        times = (link.job.created_at + timedelta(seconds=60 + n) for n in range(len(ratios)))
        trials = [
            {
                "trace_hash": str(at),
                "anchor_ratio": ratio,
                "latency_s": ratio,
                "predicted_s": ratio**2,
                "finished_at": at,
            }
            for at, ratio in zip(times, ratios, strict=True)
        ]
        session.connection().execute(insert(Trial), [shared | trial for trial in trials])

        progress = insights.progress_of(session, link)

    assert (progress.trials, len(progress.timed) < 1000) == (20_001, True)
    assert [latency for _, latency in progress.best] == [1, 0.5, 0.25]
    assert {(5060, 0.5), (9060, 40), (15060, 0.25)} <= set(map(tuple, progress.timed))
    assert progress.rank_correlation > 0.999


def test_failures_that_differ_only_in_figures_are_one_cause(database):
    link_id = rows.add_job(database)
    errors = ["used 12 MiB", "used 3,400 MiB", "crashed", "its relative error is 1e-3: C[1] is 4"]
    errors.append("its relative error is 0.25: Y[2, 3] is -1")

    def failed(position, trial_id):
        result = rows.timed(trial_id, 1.0, outcome="run_error")
        result.error = errors[position]
        return result

    rows.measure(database, link_id, list(map(rows.trial, range(len(errors)))), failed)

    with database.write() as session:
        summary = insights.summary_of(session, jobs.find(session, "job"))
        jobs.cancel(session, "job")
        pruning.delete_job(session, "job")
        assert tallies.of_job(session, "job") == {}
    counts = {group.example[:4]: group.count for group in summary.failures}
    assert counts == {"used": 2, "its ": 2, "cras": 1}
    assert summary.stages_s.keys() == {"queue", "build", "measure"}
