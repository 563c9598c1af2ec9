"""Schedules for a GPU, built and run through the real runner: emulated, and on a GPU if any."""

import pytest

from tests.support import gpus, kernels, onnx_models
from tests.support.gpus import GpuBench, random_traces
from tests.support.kernels import elementwise, script
from tunefleet.core.traces import EMPTY_TRACE
from tunefleet.models import assembly
from tunefleet.protocol import steps
from tunefleet.protocol.plugin_files import PluginFile
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose
from tunefleet.search.rules.stock import StockSpace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory):
    gpu = request.getfixturevalue("real_gpu") if request.param == "real" else None
    with GpuBench(tmp_path_factory.mktemp("gpu"), gpu) as bench:
        yield bench


def assert_right(bench, function, found):
    default = bench.establish(function).default
    assert default.outcome == "ok", default.error
    assert found
    for trace in found:
        result = bench.measure(trace)
        assert result.outcome == "ok", result.error


@pytest.mark.parametrize("name", kernels.SMALL_OPERATORS)
def test_each_operator_is_right_by_default_and_as_scheduled(bench, name):
    function = kernels.parse_operator(kernels.SMALL_OPERATORS[name])

    assert_right(bench, function, random_traces(function, 1, bench.hardware))


@pytest.mark.parametrize(
    "operator", ["matmul:m=64,n=32,k=64", "conv2d:h=8,w=8,ci=16,co=32,kh=3,kw=3,padding=1"]
)
def test_tensor_core_schedules_are_right(bench, operator):
    function = kernels.parse_operator(f"{operator},dtype=float16")
    found = random_traces(function, 1, bench.hardware, way=1)

    assert "mma_sync" in gpus.source_of(function, found[0], bench.hardware)
    assert_right(bench, function, found)


def test_a_shape_that_tensor_cores_cannot_take_gets_plain_rules(bench):
    function = kernels.parse_operator("matmul:m=7,n=5,k=3,dtype=float16")
    found = random_traces(function, 1, bench.hardware, way=1)

    assert "mma_sync" not in gpus.source_of(function, found[0], bench.hardware)
    assert_right(bench, function, found)


def test_an_in_place_function_is_restored_between_runs(bench):
    (function,) = kernels.parse(tvmscript=elementwise("C[i] = C[i] * T.float32(2) + A[i]", 500))
    assert_right(bench, function, random_traces(function, 1, bench.hardware))

    results = [bench.measure(timed=True), bench.measure()]

    assert [result.outcome for result in results] == ["ok", "ok"]


def test_a_script_with_its_own_threads_is_measured_as_it_is(bench):
    source = elementwise("C[i] = A[i] * A[i]", 96).replace(
        "range(96)", 'T.thread_binding(96, thread="threadIdx.x")'
    )
    (function,) = kernels.parse(tvmscript=source)

    assert "__launch_bounds__(96)" in gpus.source_of(function, EMPTY_TRACE, bench.hardware)
    assert_right(bench, function, [EMPTY_TRACE])


def test_stock_rules_take_over_from_the_device_space(bench, monkeypatch):
    monkeypatch.setattr(GpuSpace, "schedule", lambda *_: 1 / 0)
    function = kernels.parse_operator("matmul:m=16,n=32,k=16")

    proposals = propose(SearchRequest(function.module_json, bench.hardware, 1, seed=0))

    assert [proposal.point.space for proposal in proposals] == [StockSpace.name]
    assert_right(bench, function, [proposal.trace for proposal in proposals])


def test_the_runner_outlives_a_task_but_not_the_scratch_memory_of_a_finalist(bench):
    body = """
        B = T.sblock_alloc_buffer((64,), "float32")
        for x in T.thread_binding(64, thread="threadIdx.x"):
            with T.sblock("B"):
                i = T.axis.spatial(64, x)
                B[i] = A[i] + T.float32(1)
        for x in T.thread_binding(64, thread="threadIdx.x"):
            with T.sblock("C"):
                i = T.axis.spatial(64, x)
                C[i] = B[63 - i]
    """
    buffers = 'A: T.Buffer((64,), "float32"), C: T.Buffer((64,), "float32")'
    (staged,) = kernels.parse(tvmscript=script(buffers, body))
    (direct,) = kernels.parse(tvmscript=elementwise("C[i] = A[i]", 64))
    bench.establish(staged)
    pid = bench.runner.pid

    bench.establish(direct)
    bench.device.forget_scratch(bench.build(direct))
    assert bench.runner.pid == pid

    bench.device.forget_scratch(bench.build(staged))
    assert bench.runner.pid is None


def test_a_plugin_gets_a_runner_with_all_of_tvm(bench):
    source = b"""
import tunefleet
from tvm import te
plugin = tunefleet.Plugin(references={"twice": lambda a: 2 * a, "thrice": lambda a: 3 * a})
"""
    (function,) = kernels.parse(tvmscript=elementwise("C[i] = A[i] + A[i]", 64))
    bench.device.use_plugins((PluginFile("own.py", source),))
    try:
        found = [bench.establish(function, reference=n).default for n in ("twice", "thrice")]
    finally:
        bench.device.use_plugins(())

    assert [default.outcome for default in found] == ["ok", "wrong_result"]


def test_a_model_runs_with_one_kernel_tuned_and_the_rest_from_dlight(bench):
    source = onnx_models.model(
        "(float[64,16] x) => (float[64,8] y)",
        "h = Gemm (x, w, b)\nr = Relu (h)\ny = Softmax (r)",
        w=(16, 8),
        b=(8,),
    )
    parsed = onnx_models.parse(source)
    plan, tuned = parsed.model.plan, max(parsed.functions, key=lambda f: f.signature.flop_count)
    (trace,) = random_traces(tuned, 1, bench.hardware)
    request = gpus.request_for(tuned, trace, hardware=bench.hardware)
    choice = onnx_models.choice_of(parsed, [0] * len(plan.sites))

    scheduled = {tuned.name: request}
    assembly.build_model(
        steps.ModelBuild(choice, request.target, scheduled=scheduled, cuda=request.cuda)
    )
    reply = bench.device.check_model(onnx_models.check_request(parsed, choice.weights.parent))

    assert (reply.mismatch, reply.onnxruntime_latency_s) == (None, None)
    assert len(parsed.functions) > 1
