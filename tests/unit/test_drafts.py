"""A draft must be the very trace that TVM would have written."""

import json
import random

import pytest

from tests.support import kernels
from tunefleet.compiler import traces
from tunefleet.kernel import content_key
from tunefleet_scheduler.search import tracing
from tunefleet_scheduler.search.choices import Chooser
from tunefleet_scheduler.search.device_space import DeviceSpace
from tunefleet_scheduler.search.messages import SearchRequest
from tunefleet_scheduler.search.strategy import propose

NARROW = kernels.HARDWARE.model_copy(
    update={"cores": 8, "vector_bits": 256, "vector_registers": 16}
)
WIDE = kernels.HARDWARE.model_copy(update={"cores": 2, "vector_bits": 512, "vector_registers": 32})
MATMUL = "matmul:m=96,n=200,k=128"


def space_of(text, hardware=NARROW, constants=()):
    return DeviceSpace(kernels.module_of(kernels.parse_operator(text)), hardware, constants)


def proposed(count):
    request = SearchRequest(kernels.parse_operator(MATMUL).module_json, NARROW, count, seed=0)
    return propose(request)


@pytest.fixture
def scheduled(monkeypatch):
    """The candidates that TVM is asked to schedule."""
    asked, schedule = [], DeviceSpace.schedule
    monkeypatch.setattr(DeviceSpace, "schedule", lambda s, c: asked.append(c) or schedule(s, c))
    return asked


@pytest.mark.parametrize(("hardware", "constants"), [(NARROW, ()), (WIDE, (1,))], ids=["8", "16"])
@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=197,n=517,k=333",
        "dense:m=64,n=96,k=256,bias=true,relu=true",
        "batch_matmul:b=12,m=128,n=128,k=64",
        "conv2d:h=29,w=29,ci=37,co=53,kh=3,kw=3,padding=1,bias=true",
        "conv2d:h=28,w=28,ci=32,co=64,kh=3,kw=3,stride=2,padding=1,layout=NCHW",
        "conv2d:h=8,w=8,ci=64,co=32,kh=3,kw=3,padding=2,dilation=2,relu=true",
        "depthwise_conv2d:h=16,w=16,c=32,kh=3,kw=3,padding=1",
    ],
)
def test_drafts_equal_tvms_traces(text, hardware, constants):
    space, rng = space_of(text, hardware, constants), random.Random(0)
    candidates = [space.candidate(Chooser(rng)) for _ in range(24)]
    drafted = [(c, draft) for c in candidates if (draft := space.draft(c))]

    assert len(drafted) >= 6
    for candidate, draft in drafted:
        assert json.dumps(draft) == json.dumps(traces.encode(space.schedule(candidate).trace))


def test_a_grouped_convolution_is_left_to_tvm():
    space = space_of("conv2d:h=8,w=8,ci=64,co=32,kh=3,kw=3,padding=2,dilation=2,groups=2")

    assert space.draft(space.candidate(Chooser(random.Random(0)))) is None


def test_a_large_search_asks_tvm_for_few_traces_and_proposes_the_same(scheduled, monkeypatch):
    with_drafts = proposed(48)
    assert len(scheduled) == tracing._AUDITED_DRAFTS

    monkeypatch.setattr(DeviceSpace, "draft", lambda *_: None)
    assert proposed(48) == with_drafts
    assert all(proposal.key == content_key(proposal.trace) for proposal in with_drafts)


def test_one_batch_is_scheduled_by_tvm_alone(scheduled):
    assert len(proposed(16)) == len(scheduled) == 16


@pytest.mark.parametrize("mistake", [lambda: [[], []], lambda: 1 / 0], ids=["differs", "raises"])
def test_one_bad_draft_ends_the_drafting(scheduled, monkeypatch, mistake):
    expected, draft = proposed(32), DeviceSpace.draft
    scheduled.clear()
    monkeypatch.setattr(
        DeviceSpace, "draft", lambda s, c: mistake() if len(scheduled) == 3 else draft(s, c)
    )

    assert proposed(32) == expected
    assert len(scheduled) == 32
