"""Where a model's budget goes, and what its library is built from, given the rows."""

import pytest

from tests.support import rows
from tunefleet.core.model_plan import Implementation, Plan, Site
from tunefleet.protocol import steps
from tunefleet_db.queries import batches, blobs, job_models, jobs, losses
from tunefleet_db.tables import Job, Link
from tunefleet_scheduler.control import lifecycle
from tunefleet_scheduler.control.allocation import next_orders
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_scheduler.kinds import kind_of, model_phases

SITES = {"large": {"direct": 64, "lean": 48}, "small": {"only": 16}}
"""The size of the matmul that stands for each implementation."""


@pytest.fixture
def links(database):
    """Link ids by kernel, of one job with a model."""
    ids, sites = {}, []
    for group, kernels in enumerate(SITES.values()):
        for name, size in kernels.items():
            ids[name] = rows.add_job(database, name, f"matmul:m={size},n={size},k={size}")
            with database.write() as session:
                link = session.get_one(Link, ids[name])
                link.job_id, link.name, link.kernel, link.alternatives = "direct", name, name, group
        options = [Implementation(kernel=name, reads=["plain"], writes="plain") for name in kernels]
        sites.append(Site(inputs=[group], output=group + 1, implementations=options))
    plan = Plan(sites=sites, layout_changes={}, other_calls={}, guessed_s=dict.fromkeys(ids, 1))
    with database.write() as session:
        session.query(Job).filter(Job.id != "direct").delete()
        parsed = steps.ParsedModel(b"module", plan, [], b"inputs", {}, [])
        model = job_models.new_model(session, blobs.put(session, b"onnx"), parsed)
        jobs.find(session, "direct").model = model
    rows.add_workers(database)
    return ids


def record(database, links, **seconds):
    trial_ids = {}
    for name, time_s in seconds.items():
        (trial_ids[name],) = rows.measure(
            database, links[name], [rows.trial(name)], lambda _, n, s=time_s: rows.timed(n, s)
        )
    return trial_ids


def next_kernel(database):
    with database.read() as session:
        order = next(next_orders(Snapshot.take(session, None), []))
        return session.get_one(Link, order.link_id).kernel


def end_search(database):
    with database.write() as session:
        jobs.find(session, "direct").stop_reason = "seconds"
        lifecycle.advance(session, "direct")


def test_each_operator_is_tried_before_any_rival(database, links):
    order = []
    for _ in links:
        order.append(next_kernel(database))
        record(database, links, **{order[-1]: 1.0})

    assert order == ["lean", "only", "direct"]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({"direct": 90, "lean": 10, "only": 0.4}, "lean"),
        ({"direct": 90, "lean": 10, "only": 5}, "only"),
    ],
)
def test_the_budget_goes_where_the_models_time_can_fall_most(database, links, seconds, expected):
    record(database, links, **seconds)

    assert next_kernel(database) == expected


@pytest.mark.parametrize("order", [("direct", "lean", "only"), ("only", "lean", "direct")])
def test_records_reach_their_kernels_in_whatever_order_they_were_stored(database, links, order):
    seconds = {"direct": 1, "lean": 5, "only": 1}
    trial_ids = record(database, links, **{name: seconds[name] for name in order})

    end_search(database)

    with database.read() as session:
        model = jobs.find(session, "direct").model
        recipe = model_phases.draft_recipe(session, model)
        assert recipe.trials == {name: trial_ids[name] for name in ("direct", "only")}
        assert {batch.link.kernel for batch in batches.open_batches(session)} == {"direct", "only"}


def test_a_library_whose_workers_keep_dying_fails_the_job_and_not_its_kernels(database, links):
    end_search(database)
    with database.write() as session:
        model_phases.store_starters(session, jobs.find(session, "direct").model, {})

    for _ in range(losses.MAX_LOSSES):
        with database.read() as session:
            (batch,) = batches.open_batches(session)
        with rows.holding(database, rows.claim(database, batch.id, "build")) as (session, held):
            losses.give_back(session, held, "its worker stopped answering")
    end_search(database)

    with database.read() as session:
        job = jobs.find(session, "direct")
        assert (job.error_code, [link.error for link in job.links]) == ("model_failed", [None] * 3)
        assert "lost 4 times" in job.error_message


def test_a_model_builds_on_trials_whose_job_and_reference_are_gone(database, links):
    trial_ids = record(database, links, direct=1, only=1)
    with database.write() as session:
        job = jobs.find(session, "direct")
        job.trials_reserved = 0
        for link in job.links:
            link.trials_reserved, link.task.reference_blob = 0, None
    end_search(database)
    with database.read() as session:
        job = jobs.find(session, "direct")
        assert model_phases.draft_recipe(session, job.model).trials == trial_ids
        waiting = [k for k in job.links if k.state == "stopped" and kind_of(job).needs_reference(k)]
        assert {link.kernel for link in waiting} == {"direct", "only"}
