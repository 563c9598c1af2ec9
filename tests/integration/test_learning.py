"""The cost model learns from rows. The timings are real ones, recorded by `record_trials.py`."""

import json
import math
from pathlib import Path

import pytest
from scipy.stats import spearmanr

from tests.support import kernels, rows
from tunefleet.core.hardware import Hardware
from tunefleet.search.choices import Chooser
from tunefleet.search.cost_model import ESTIMATE, CostModel
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.rules.stock import StockSpace
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import Link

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
    return CostModel(request.observations, 0, request.related)


def ranking_quality(model, points):
    """Spearman's correlation. Chance gives 0, give or take 0.14 for this many points."""
    predicted = model.predict([features for _, features, _ in points])
    is_blind = len(set(predicted)) == 1
    return 0 if is_blind else spearmanr(predicted, [ratio for _, _, ratio in points]).statistic


@pytest.mark.parametrize("space_type", [DeviceSpace, StockSpace])
def test_it_ranks_trials_that_it_was_not_trained_on(database, space_type):
    training, unseen = recorded(space_type)
    link_id = rows.add_job(database, operator=OPERATOR, hardware=HARDWARE)
    untrained = ranking_quality(model_for(database, link_id), unseen)

    store(database, link_id, space_type, training)

    trained = ranking_quality(model_for(database, link_id), unseen)
    print(f"{space_type.name}: {untrained:.2f} untrained, {trained:.2f} trained")
    assert trained > max(0.6, untrained)


def test_a_task_without_trials_learns_from_its_family_and_from_no_other(database):
    training, unseen = recorded(StockSpace)
    store(database, rows.add_job(database, "tuned", OPERATOR, HARDWARE), StockSpace, training)

    relative = rows.add_job(database, "relative", "matmul:m=128,n=192,k=320", HARDWARE)
    stranger = rows.add_job(database, "stranger", "softmax:m=128,n=192", HARDWARE)

    assert ranking_quality(model_for(database, relative), unseen) > 0.6
    assert not model_for(database, stranger).trained
