"""The cost model learns from rows. The timings are real ones, recorded by `record_trials.py`."""

import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from tests.support import kernels, rows
from tunefleet.core.hardware import Hardware
from tunefleet.protocol.children import ChildOptions
from tunefleet.search import prior, training
from tunefleet.search.choices import Chooser
from tunefleet.search.cost_model import CostModel
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.features import ESTIMATE
from tunefleet.search.messages import OWN_CPU_SPACE, Observation, Point
from tunefleet.search.prior import Prior
from tunefleet.search.rules.stock import StockSpace
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import priors
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import Link
from tunefleet_scheduler.control.retraining import retrain_if_due

RECORDING = Path(__file__).parents[1] / "data" / "trials.jsonl"
HEADER, *RECORDED = map(json.loads, RECORDING.read_text().splitlines())
HARDWARE = Hardware(**HEADER["hardware"])
OPERATOR = "matmul:m={m},n={n},k={k}".format(**HEADER["workload"]["params"])
HELD_OUT = 50


def recorded(space_type):
    space = space_type(kernels.module_of(kernels.parse_operator(OPERATOR)), HARDWARE)
    found = []
    for name, decisions, ratio in RECORDED:
        if name == space.name:
            candidate = space.candidate(Chooser.repeating(decisions))
            assert candidate.decisions == decisions, "the space has changed; record again"
            found.append(
                (decisions, candidate.features | {ESTIMATE: math.log(candidate.cycles)}, ratio)
            )
    return found[HELD_OUT:], found[:HELD_OUT]


def store(database, link_id, space_type, points):
    stored = [
        rows.trial(n, space=space_type.name, decisions=decisions, features=features)
        for n, (decisions, features, _) in enumerate(points)
    ]
    rows.measure(database, link_id, stored, lambda n, trial: rows.timed(trial, points[n][2]))


def model_for(database, link_id):
    with database.read() as session:
        request = search_request(session, session.get(Link, link_id), count=1)
    return CostModel(request.observations, Prior(), request.related)


def ranking_quality(model, points):
    """Spearman's correlation. Chance gives 0, give or take 0.14 for this many points."""
    predicted = model.predict([features for _, features, _ in points])
    is_blind = len(set(predicted)) == 1
    return 0 if is_blind else spearmanr(predicted, [ratio for _, _, ratio in points]).statistic


@pytest.mark.parametrize("space_type", [DeviceSpace, StockSpace])
def test_it_ranks_trials_that_it_was_not_trained_on(database, space_type):
    seen, unseen = recorded(space_type)
    link_id = rows.add_job(database, operator=OPERATOR, hardware=HARDWARE)
    untrained = ranking_quality(model_for(database, link_id), unseen)

    store(database, link_id, space_type, seen)

    trained = ranking_quality(model_for(database, link_id), unseen)
    print(f"{space_type.name}: {untrained:.2f} untrained, {trained:.2f} trained")
    assert trained > max(0.6, untrained)


def test_a_task_without_trials_learns_from_its_family_and_from_no_other(database):
    seen, unseen = recorded(StockSpace)
    store(database, rows.add_job(database, "tuned", OPERATOR, HARDWARE), StockSpace, seen)

    relative = rows.add_job(database, "relative", "matmul:m=128,n=192,k=320", HARDWARE)
    stranger = rows.add_job(database, "stranger", "softmax:m=128,n=192", HARDWARE)

    assert ranking_quality(model_for(database, relative), unseen) > 0.6
    assert not model_for(database, stranger).trained


def observed(points):
    return [Observation(Point(DeviceSpace.name, *each[:2]), each[2]) for each in points]


def test_the_shipped_prior_is_small_and_beats_the_estimate_on_a_cpu_that_it_never_saw():
    task = observed([*itertools.chain(*recorded(DeviceSpace))])

    shipped, estimate = (
        training.rank_correlation(p, task) for p in (Prior.shipped(OWN_CPU_SPACE), Prior())
    )

    print(f"{shipped:.2f} against {estimate:.2f}")
    assert shipped > estimate
    assert Path(prior.__file__).with_name("prior.npz").stat().st_size < 2e6


def on_an_odd_device(points, dislike):
    """As the shipped prior says, except that unrolling takes so many times as long."""
    times = np.exp(
        Prior.shipped(OWN_CPU_SPACE).log_cycles([features for _, features, _ in points]) - 20
    )
    return [
        (decisions, features, seconds * (dislike if features.get("unroll", 1) > 1 else 1))
        for (decisions, features, _), seconds in zip(points, times, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dislike", [3, 1], ids=["something to learn", "nothing"])
def test_a_fleet_uses_its_own_prior_only_if_that_ranks_better(database, nursery, tmp_path, dislike):
    points, rng = (
        on_an_odd_device([*itertools.chain(*recorded(DeviceSpace))], dislike),
        random.Random(0),
    )
    for m in range(1, 10):
        link_id = rows.add_job(database, f"job {m}", f"matmul:m={m},n=8,k=8", HARDWARE)
        with database.read() as session:
            assert not priors.is_due(session, rows.CLASS)
        store(database, link_id, DeviceSpace, rng.sample(points, 60))

    with Child(nursery, ChildOptions(4 << 30, tmp_path)) as child:
        retrain_if_due(database, child, rows.CLASS)

    with database.read() as session:
        stored = priors.current(session)[rows.CLASS]
        assert not priors.is_due(session, rows.CLASS)
        trees = search_request(session, session.get(Link, link_id), 1).fleets_trees
        assert (stored.score > stored.prior_score + 0.1) == bool(trees) == (dislike > 1)
    assert training.rank_correlation(Prior.shipped(OWN_CPU_SPACE, trees), observed(points)) > 0.9
