"""What the search proposes must replay anywhere, and compute the right thing."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import tvm

from tests.support import kernels
from tests.support.kernels import HARDWARE
from tunefleet.compiler import traces
from tunefleet.compiler.packing import split_off_packing
from tunefleet.core import catalog, tensors
from tunefleet.core.keys import content_key
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.cpu.tiles import Placement
from tunefleet.search.messages import Observation, SearchRequest
from tunefleet.search.proposals import propose
from tunefleet.search.rules.stock import StockSpace

pytestmark = pytest.mark.slow

REPLAY_WITH_STOCK_TVM = """
import json, sys, tvm, tvm_ffi
for name, module, trace, expected in json.load(sys.stdin):
    schedule = tvm.s_tir.Schedule(tvm.ir.load_json(module))
    tvm.s_tir.Trace.apply_json_to_schedule(trace, schedule)
    print(name, tvm_ffi.structural_equal(schedule.mod, tvm.ir.load_json(expected)))
assert not any(name.startswith("tunefleet") for name in sys.modules)
"""

TWO_CORES = HARDWARE.model_copy(update={"cores": 2})


def random_schedules(space, count):
    rng = random.Random(0)
    return [space.schedule(space.candidate(Chooser(rng))) for _ in range(count)]


def test_traces_survive_json_and_replay_in_a_fresh_process():
    cases = []
    for name, text in kernels.SMALL_OPERATORS.items():
        function = kernels.parse_operator(text)
        module = kernels.module_of(function)
        for space in (DeviceSpace(module, TWO_CORES), StockSpace(module, TWO_CORES)):
            for schedule in random_schedules(space, 3):
                trace, expected = traces.encode(schedule.trace), tvm.ir.save_json(schedule.mod)
                assert trace[0]
                cases.append((name, function.module_json, trace, expected))

    replay = [sys.executable, "-c", REPLAY_WITH_STOCK_TVM]
    done = subprocess.run(replay, input=json.dumps(cases), capture_output=True, text=True)

    assert done.stdout.splitlines() == [f"{case[0]} True" for case in cases], done.stderr


@pytest.mark.parametrize(
    "text",
    [
        *kernels.SMALL_OPERATORS.values(),
        "matmul:m=1,n=1,k=300007",
        "matmul:m=1,n=37,k=128",
        "dense:m=13,n=29,k=96,bias=true,dtype=int8",
        "conv2d:h=8,w=8,ci=64,co=32,kh=3,kw=3,padding=2,dilation=2,groups=2,relu=true",
        "depthwise_conv2d:h=12,w=20,c=6,kh=3,kw=3,padding=1,layout=NCHW",
        "softmax:m=1,n=70001",
        "conv2d:h=7,w=31,ci=5,co=53,kh=3,kw=3,padding=1,bias=true",
        "conv2d:h=5,w=37,ci=3,co=19,kh=3,kw=3,padding=1,layout=NCHW",
        "depthwise_conv2d:h=5,w=31,c=21,kh=3,kw=3,padding=1",
        "matmul:m=13,n=40,k=64,dtype=uint8",
        "conv2d:h=6,w=6,ci=8,co=32,kh=3,kw=3,padding=1,dtype=uint8",
    ],
)
def test_schedules_of_the_device_space_keep_the_result(text):
    function = kernels.parse_operator(text)

    check_results(
        function, random_schedules(DeviceSpace(kernels.module_of(function), TWO_CORES), 4)
    )


@pytest.mark.parametrize(
    "sizes", ["h=16,w=16,c=32,padding=1", "h=13,w=23,c=16,padding=2,stride=2,bias=true"]
)
def test_padding_inlined_into_a_sliding_window_keeps_the_result(sizes):
    function = kernels.parse_operator(f"depthwise_conv2d:kh=3,kw=3,{sizes}")
    space, rng = DeviceSpace(kernels.module_of(function), TWO_CORES), random.Random(0)
    wanted = {"0.0.producer0": Placement.INLINED}
    candidates = [space.candidate(Chooser(rng, wanted)) for _ in range(40)]
    inlined = [c for c in candidates if wanted.items() <= c.decisions.items()][:3]

    assert len(inlined) == 3
    check_results(function, map(space.schedule, inlined))


def check_results(function, schedules):
    module = kernels.module_of(function)
    arrays = [
        tensors.random_array(argument, seed, *tensors.default_range(argument, positive=False))
        for seed, argument in enumerate(function.signature.arguments)
    ]
    expected = kernels.run(tvm.tirx.build(module, HARDWARE.target), *arrays)

    for schedule in schedules:
        actual = kernels.run(tvm.tirx.build(schedule.mod, HARDWARE.target), *arrays)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("operator", catalog.OPERATORS.values(), ids=lambda o: o.name)
def test_first_proposals_are_vectorised_and_parallel(operator):
    text = operator.example.replace("n=128,vocab", "n=2048,vocab")
    function = kernels.parse_operator(text)

    proposals = propose(SearchRequest(function.module_json, TWO_CORES, count=4, seed=0))

    assert len(proposals) == 4
    for proposal in proposals:
        scheduled = traces.replay(kernels.module_of(function), proposal.trace).mod.script()
        assert "T.parallel" in scheduled
        assert "T.vectorized" in scheduled


@pytest.mark.parametrize("features", [(), ("avx512_vnni",)])
def test_bytes_use_vnni_where_the_device_has_it(features):
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake", "num-cores": 2}
    device = {"target": target, "vector_bits": 512, "vector_registers": 32, "features": features}
    function = kernels.parse_operator("dense:m=64,n=128,k=256,dtype=uint8")

    (best,) = propose(
        SearchRequest(function.module_json, TWO_CORES.model_copy(update=device), 1, 0)
    )

    scheduled = traces.replay(kernels.module_of(function), best.trace).mod
    assert ("vpdpbusd" in tvm.tirx.build(scheduled, target).inspect_source("s")) == bool(features)


def test_a_convolutions_odd_channels_are_padded_to_whole_vectors():
    function = kernels.parse_operator("conv2d:h=29,w=29,ci=37,co=53,kh=3,kw=3,padding=1")

    (best,) = propose(SearchRequest(function.module_json, TWO_CORES, 1, 0))

    assert best.point.features["lane_use"] == 1
    assert "PadEinsum" in [instruction[0] for instruction in best.trace[0]]


def test_a_rows_tail_needs_no_scalar_exponential():
    function = kernels.parse_operator("softmax:m=64,n=197")

    for schedule in random_schedules(DeviceSpace(kernels.module_of(function), TWO_CORES), 4):
        assert "expf" not in tvm.tirx.build(schedule.mod, HARDWARE.target).inspect_source("asm")


def test_a_seed_fixes_the_proposals():
    module_json = kernels.parse_operator("matmul:m=64,n=64,k=64").module_json

    first, again, other = (propose(SearchRequest(module_json, HARDWARE, 4, s)) for s in (1, 1, 2))

    assert first == again != other


def test_a_small_space_is_used_up_without_repeats():
    module_json = kernels.parse(tvmscript=kernels.elementwise("C[i] = A[i]", 8))[0].module_json
    observations, known = [], []
    while found := propose(
        SearchRequest(module_json, HARDWARE, 8, 0, observations, [], frozenset(known))
    ):
        observations += [Observation(proposal.point, 1e-6) for proposal in found]
        known += [content_key(proposal.trace) for proposal in found]
        assert len(known) < 50

    assert len(known) == len(set(known)) > 0


def test_an_unrecognised_function_gets_other_rules_and_is_told_why():
    swapped = kernels.plain_matmul(32, 32, 32).replace("[x, y, z]", "[y, x, z]")
    (function,) = kernels.parse(tvmscript=swapped)

    proposals = propose(SearchRequest(function.module_json, TWO_CORES, 5, 0))

    assert [each.point.space for each in proposals] == ["outer/1"] * 2 + [StockSpace.name] * 3
    assert {proposal.stands_in_for for proposal in proposals} == {
        "tunefleet's own space does not cover it, as the axes of its block 'product' are not "
        "loops of fixed lengths, in order"
    }


def test_a_chooser_refits_kept_decisions_to_the_nearest_option():
    chooser = Chooser(random.Random(0), {"tile": 12, "other": 4})

    assert chooser.choose("tile", [1, 2, 7, 14, 28]) == 14
    assert chooser.choose("other", [2, 4, 8]) == 4


@pytest.mark.parametrize(("k", "is_packed_ahead"), [(15, False), (16, True)])
def test_a_copy_small_enough_for_the_stack_is_never_a_parameter(k, is_packed_ahead):
    function = kernels.parse_operator(f"matmul:m=2,n=16,k={k}")
    trace = kernels.trace_of(function, lambda s: s.cache_read(s.get_sblock("C"), 1, "global"))
    scheduled = traces.replay(kernels.module_of(function), trace).mod

    module, packed = split_off_packing(scheduled, (1,))

    assert bool(packed) == is_packed_ahead
    listing = tvm.tirx.build(module, target=kernels.HARDWARE.target).inspect_source("ll")
    assert ("AllocWorkspace" in listing) == is_packed_ahead


def test_a_space_that_breaks_is_named_and_tried_again(monkeypatch):
    request = SearchRequest(
        kernels.parse_operator("matmul:m=9,n=19,k=29").module_json, HARDWARE, 1, 0
    )
    with monkeypatch.context() as broken:
        broken.setattr(DeviceSpace, "__init__", lambda *_: {}["a slip"])
        (stand_in,) = propose(request)
    (later,) = propose(request)

    assert stand_in.point.space == StockSpace.name
    assert stand_in.stands_in_for == "the device space could not be opened (KeyError: 'a slip')"
    assert (later.point.space, later.stands_in_for) == (DeviceSpace.name, None)
