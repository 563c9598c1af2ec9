"""Sums of bfloat16 products. The instruction is compiled everywhere, and run where it can be."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import tvm

from tests.support import kernels
from tests.support.kernels import HARDWARE, ZEN_4, needs_bfloat16
from tests.unit.test_spaces import REPLAY_WITH_STOCK_TVM
from tunefleet.compiler import reference, traces
from tunefleet.compiler.packing import split_off_packing
from tunefleet.core import tensors
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose

pytestmark = pytest.mark.slow

OPERATORS = [
    "matmul:m=24,n=64,k=96",
    "matmul:m=29,n=50,k=71",
    "matmul:m=64,n=3,k=33",
    "dense:m=16,n=48,k=65,bias=true,relu=true",
    "batch_matmul:b=3,m=17,n=32,k=24,transpose_b=true",
    "conv2d:h=7,w=6,ci=16,co=48,kh=3,kw=3,padding=1,stride=2,bias=true",
    "conv2d:h=6,w=8,ci=18,co=32,kh=3,kw=3,padding=1,layout=NCHW",
]
TWO_CORES = HARDWARE.model_copy(update={"cores": 2})


def in_bfloat16(text):
    return kernels.parse_operator(f"{text},dtype=bfloat16")


def with_float32_result(m, n, k):
    types = {"A": ((m, k), "bfloat16"), "B": ((k, n), "bfloat16"), "C": ((m, n), "float32")}
    body = f"""
        for x, y, z in T.grid({m}, {n}, {k}):
            with T.sblock("product"):
                i, j, r = T.axis.remap("SSR", [x, y, z])
                with T.init():
                    C[i, j] = T.float32(0)
                C[i, j] += T.Cast("float32", B[r, j]) * T.Cast("float32", A[i, r])
    """
    parameters = ", ".join(f'{name}: T.Buffer({s}, "{t}")' for name, (s, t) in types.items())
    return kernels.parse(tvmscript=kernels.script(parameters, body))[0]


def random_traces(function, hardware, count, with_instruction):
    space, rng = DeviceSpace(kernels.module_of(function), hardware), random.Random(0)
    candidates = (space.candidate(Chooser(rng)) for _ in range(400))
    wanted = [c for c in candidates if (c.features.get("dot") == 2) == with_instruction][:count]
    assert len(wanted) == count
    return [traces.encode(space.schedule(candidate).trace) for candidate in wanted]


def check_results(function, modules):
    """As close to float64 as the result's own type allows."""
    arguments = function.signature.arguments
    arrays = [tensors.random_array(argument, n, -1, 1) for n, argument in enumerate(arguments)]
    widened = tvm.tirx.build(reference.widen(function.module_json), HARDWARE.target)
    exact = kernels.run(widened, *(array.astype(np.float64) for array in arrays))
    rtol = 2**-8 if arguments[-1].dtype == "bfloat16" else 0

    for module in modules:
        actual = kernels.run(tvm.tirx.build(module, HARDWARE.target), *arrays)
        np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=rtol, atol=2e-5)


@pytest.mark.parametrize("features", [(), ZEN_4.features])
@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=197,n=384,k=385",
        "dense:m=64,n=128,k=256,bias=true,relu=true",
        "batch_matmul:b=12,m=96,n=96,k=32,transpose_b=true",
        "conv2d:h=14,w=14,ci=64,co=64,kh=3,kw=3,padding=1",
        "conv2d:h=14,w=14,ci=64,co=64,kh=3,kw=3,padding=1,layout=NCHW",
    ],
)
def test_the_first_guess_has_the_instruction_where_the_device_has_it(text, features):
    function, device = in_bfloat16(text), ZEN_4.model_copy(update={"features": features})

    (best,) = propose(SearchRequest(function.module_json, device, 1, 0))

    built = tvm.tirx.build(traces.scheduled(kernels.module_of(function), best.trace), device.target)
    assert ("vdpbf16ps" in built.inspect_source("s")) == bool(features)


def test_constant_weights_are_packed_in_pairs_ahead_of_time():
    function = in_bfloat16("dense:m=64,n=128,k=255")

    (best,) = propose(SearchRequest(function.module_json, ZEN_4, 1, 0, constants=(1,)))

    scheduled = traces.scheduled(kernels.module_of(function), best.trace)
    _, (packed,) = split_off_packing(scheduled, (1,))
    assert (packed.dtype, packed.shape[1], packed.shape[-1]) == ("bfloat16", 128, 2)


def test_a_kernel_that_packs_its_weights_ahead_can_also_pack_them_in_the_call():
    function = with_float32_result(24, 64, 65)
    request = SearchRequest(function.module_json, TWO_CORES, 8, 0, constants=(1,))
    trace = next(p.trace for p in propose(request) if p.point.features.get("vector_pack"))
    scheduled = traces.scheduled(kernels.module_of(function), trace)

    module, packed = split_off_packing(scheduled, (1,))

    assert packed
    check_results(function, [module])


@needs_bfloat16
@pytest.mark.parametrize("text", [*OPERATORS, None])
def test_the_instruction_keeps_the_result(text):
    function = in_bfloat16(text) if text else with_float32_result(21, 48, 131)
    module = kernels.module_of(function)

    found = random_traces(function, TWO_CORES, 4, with_instruction=True)

    check_results(function, (traces.scheduled(module, trace) for trace in found))


@pytest.mark.parametrize("text", OPERATORS[1::2])
def test_schedules_without_the_instruction_keep_the_result(text):
    function, device = in_bfloat16(text), TWO_CORES.model_copy(update={"features": ()})
    module = kernels.module_of(function)

    found = random_traces(function, device, 2, with_instruction=False)

    check_results(function, (traces.scheduled(module, trace) for trace in found))


def test_stock_tvm_replays_a_marked_trace_and_gets_the_result_on_any_cpu():
    function = with_float32_result(21, 48, 131)
    found = random_traces(function, ZEN_4, 3, with_instruction=True)
    modules = [traces.replay(kernels.module_of(function), trace).mod for trace in found]
    cases = [
        ("marked", function.module_json, trace, tvm.ir.save_json(module))
        for trace, module in zip(found, modules, strict=True)
    ]

    replay = [sys.executable, "-c", REPLAY_WITH_STOCK_TVM]
    done = subprocess.run(replay, input=json.dumps(cases), capture_output=True, text=True)

    assert done.stdout.splitlines() == ["marked True"] * 3, done.stderr
    check_results(function, modules)
