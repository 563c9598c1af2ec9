"""What a cubin takes corrects its estimate, and so a pack's order, without a GPU."""

import random
from itertools import islice

import pytest

from tests.support import gpus, kernels
from tunefleet.compiler import traces
from tunefleet.compiler.build import build_candidate
from tunefleet.core.libraries import Usage
from tunefleet.search.choices import Chooser
from tunefleet.search.evolution import Evolution, point_of, with_estimate
from tunefleet.search.gpu.as_built import slowdown
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.search.messages import Observation, SearchRequest
from tunefleet.search.rounds import Entrant
from tunefleet.search.strategy import Knowledge, Learner
from tunefleet.search.training import retrain
from tunefleet_workers.packs.rounds import promise

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built():
    """A favourite of the search, with so many blocks that their registers matter."""
    function, rng = kernels.parse_operator("softmax:m=16384,n=512"), random.Random(0)
    space = GpuSpace(kernels.module_of(function), gpus.H100)
    ((candidate, _),) = islice(
        Evolution(space, Knowledge(), Learner(Knowledge(), rng), rng).picks(), 1
    )
    trace = traces.encode(space.schedule(candidate).trace)
    usage = build_candidate(gpus.request_for(function, trace)).usage
    search = SearchRequest(function.module_json, gpus.H100, 1, 0)
    return Entrant(trace=trace, point=point_of(space, candidate), usage=usage), search


def test_registers_and_spills_beyond_the_estimates_make_a_kernel_slower(built):
    features, (usage,) = built[0].point.features, built[0].usage
    assumed = Usage(int(features["registers"]), 0, 0)

    assert usage.registers > 0
    assert slowdown(features, [assumed], gpus.H100) == pytest.approx(1)
    assert slowdown(features, [assumed._replace(registers=255)], gpus.H100) > 1.01
    assert slowdown(features, [assumed._replace(spilled_bytes=200)], gpus.H100) > 1


def test_a_pack_measures_the_hungrier_of_two_equals_later(built):
    lean, search = built
    hungry = lean.model_copy(update={"usage": (Usage(255, 200, 0),)})
    slow = lean.model_copy(update={"predicted_s": 1.0})
    quick = hungry.model_copy(update={"predicted_s": 0.01})

    assert promise.in_order([hungry, lean], search) == [lean, hungry]
    assert promise.in_order([slow, quick], search) == [quick, slow]


def test_a_gpus_class_learns_a_prior_from_its_own_trials():
    module, rng = kernels.module_of(kernels.parse_operator("softmax:m=512,n=512")), random.Random(0)
    space = GpuSpace(module, gpus.H100)

    def observed():
        candidate = with_estimate(space.candidate(Chooser(rng)))
        point = point_of(space, candidate)
        return Observation(point, 1e-9 * candidate.cycles * point.features["threads"])

    retrained = retrain([[observed() for _ in range(30)] for _ in range(9)])

    assert retrained.trees
    assert retrained.score > retrained.estimate_score + 0.1
