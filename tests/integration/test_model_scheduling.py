"""Where a model's budget goes, and what its library is built from, given the rows."""

import pytest

from tests.support import rows
from tunefleet.core.model_plan import Implementation, Plan, Site
from tunefleet.protocol import steps
from tunefleet_db.queries import batches, blobs, job_models, jobs, losses
from tunefleet_db.tables import Job, Link, Trial
from tunefleet_scheduler.control import lifecycle
from tunefleet_scheduler.control.orders import next_orders
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_scheduler.kinds import kind_of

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


def advance(database):
    with database.write() as session:
        lifecycle.advance(session, "direct")
        job = jobs.find(session, "direct")
        return job.state, job.model.draft and job.model.draft.recipe


def holding_library(database):
    with database.read() as session:
        (batch,) = (b for b in batches.open_batches(session) if b.kind == "export")
    return rows.holding(database, rows.claim(database, batch.id, "build"))


def check_library(database, content):
    with holding_library(database) as (session, held):
        model = jobs.find(session, "direct").model
        job_models.set_files(session, model, job_models.DRAFT, {"a": blobs.put(session, content)})
        job_models.record_check(session, held, job_models.Checked(0, 1, 1, False))


def fail_library(database, *suspects):
    with holding_library(database) as (session, held):
        job_models.record_failure(session, held, "it differs", suspects)


def add_twin(session, job):
    def fields(row, names):
        return {name: getattr(row, name) for name in names.split()}

    of_link = "task name kernel weight alternatives argument_names own_traces"
    of_job = "name spec task_set priority atol build_timeout_s run_timeout_s"
    parsed = steps.ParsedModel(b"module", job.model.plan, [], b"inputs", {}, [])
    model = job_models.new_model(session, job.model.onnx_blob, parsed)
    with session.no_autoflush:
        links = [Link(**fields(link, of_link)) for link in job.links]
        session.add(twin := Job(id="twin", links=links, model=model, **fields(job, of_job)))
    session.flush()
    return twin


def served(database):
    with database.read() as session:
        files = job_models.files_of(jobs.find(session, "direct").model, job_models.SERVED)
        return [blobs.get(session, key) for key in files.values()]


def test_a_model_that_cannot_work_fails_before_it_has_spent_anything(database, links):
    _, first = advance(database)
    fail_library(database, "only")
    _, second = advance(database)
    fail_library(database, "only")

    assert advance(database) == ("failed", None)
    assert ({*first.guessed}, second.guessed) == ({"direct", "only"}, ("direct",))
    assert served(database) == []


def test_a_checked_library_is_served_until_a_better_one_has_passed(database, links):
    advance(database)
    check_library(database, b"first")
    trial_ids = record(database, links, direct=1, only=1)
    end_search(database)
    assert advance(database)[1].trials == trial_ids

    fail_library(database, "only")
    assert advance(database)[1].trials == {"direct": trial_ids["direct"]}
    assert served(database) == [b"first"]
    check_library(database, b"last")

    assert (advance(database), served(database)) == (("succeeded", None), [b"last"])
    with database.read() as session:
        warning = (
            "does without the schedules of only, and may be slow, because with them it differs"
        )
        assert any(warning in each for each in jobs.find(session, "direct").warnings)


@pytest.mark.parametrize(
    "change", [None, "onnx_blob", "inputs_blob", "external", "disturbed", "upgraded", "beaten"]
)
def test_a_library_is_taken_over_only_if_nothing_has_changed(database, links, change):
    advance(database)
    check_library(database, b"first")
    if change == "beaten":
        record(database, links, only=1)

    with database.write() as session:
        earlier = jobs.find(session, "direct").model
        model, other = add_twin(session, earlier.job).model, blobs.put(session, b"other")
        if change in ("onnx_blob", "inputs_blob"):
            setattr(model, change, other)
        if change == "external":
            job_models.set_files(session, model, job_models.EXTERNAL, {"data": other})
        if change == "upgraded":
            earlier.recipe = earlier.recipe.model_copy(update={"source_digest": "older"})
        earlier.disturbed = change == "disturbed"

        kind_of(model.job).reuse(session, earlier.job)

        taken = job_models.files_of(model, job_models.SERVED), model.latency_s
        assert taken == (({}, None) if change else ({"a": blobs.put(session, b"first")}, 1))


@pytest.mark.parametrize(("lean_s", "kinds"), [(1.2, ["race"]), (5, ["export"])])
def test_rivals_race_only_if_they_are_close(database, links, lean_s, kinds):
    record(database, links, direct=1, lean=lean_s, only=1)

    end_search(database)

    with database.read() as session:
        assert [batch.kind for batch in batches.open_batches(session)] == kinds


@pytest.mark.parametrize(("default_s", "kinds"), [(0.5, ["race"]), (2, ["export"])])
def test_a_default_leads_only_by_winning_a_race(database, links, default_s, kinds):
    default = record(database, links, only=default_s)["only"]
    with database.write() as session:
        trial = session.get_one(Trial, default)
        trial.origin, trial.is_anchor, trial.anchor_ratio = "default", False, None
    rows.measure(database, links["only"], [rows.trial("searched")], lambda _, n: rows.timed(n, 1))

    end_search(database)

    with database.read() as session:
        assert [batch.kind for batch in batches.open_batches(session)] == kinds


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
        recipe = model.draft.recipe
        assert recipe.trials == {name: trial_ids[name] for name in ("direct", "only")}
        assert [batch.kind for batch in batches.open_batches(session)] == ["export"]


def test_a_library_whose_workers_keep_dying_fails_the_job_and_not_its_kernels(database, links):
    end_search(database)

    # The second library does without the first guesses.
    for _ in range(2 * losses.MAX_LOSSES):
        with holding_library(database) as (session, held):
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
        assert job.model.draft.recipe.trials == trial_ids
        assert {link.state for link in job.links} == {"done"}
