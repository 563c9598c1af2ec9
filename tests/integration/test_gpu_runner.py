"""Schedules for a GPU, built and run through the real runner: emulated, and on a GPU if any."""

import re
from dataclasses import replace

import pytest

from tests.support import gpus, kernels
from tests.support.gpus import random_traces
from tests.support.kernels import elementwise, script
from tunefleet.compiler import traces
from tunefleet.core.ranged_functions import RangedFunction
from tunefleet.core.traces import EMPTY_TRACE
from tunefleet.host.typical_gpus import typical_gpu
from tunefleet.protocol import steps
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.protocol.plugin_files import PluginFile
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.validation import parse
from tunefleet.ranged.objects import build_library
from tunefleet.ranged.parsing import parse_ranged
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose
from tunefleet.search.rules.stock import StockSpace
from tunefleet_workers.measure.messages import RangedCheck

pytestmark = pytest.mark.slow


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
def test_the_wmma_schedules_of_older_gpus_are_right(bench, operator):
    function = kernels.parse_operator(f"{operator},dtype=float16")
    found = random_traces(function, 1, typical_gpu(75), way=1)

    assert "mma_sync" in gpus.source_of(function, found[0], bench.hardware)
    assert_right(bench, function, found)


_CONVOLUTION = "conv2d:h=7,w=7,ci=16,co=40,kh=3,kw=3,padding=1,bias=true"
_FMA, _MMA, _WGMMA = 3, 4, 5


@pytest.mark.parametrize(
    ("operator", "decisions", "instruction"),
    [
        ("matmul:m=70,n=100,k=72", {"way": _FMA, "staging1": 0, "chunks": 2}, r"LDGSTS"),
        ("dense:m=33,n=50,k=40", {"way": _FMA, "staging1": 1, "staging2": 2}, r"LDGSTS"),
        (f"{_CONVOLUTION},dtype=float16,layout=NCHW", {"way": _MMA}, r"HMMA\.16816\.F32 "),
        (f"{_CONVOLUTION},dtype=bfloat16", {"way": _MMA}, r"HMMA\.16816\.F32\.BF16"),
        ("dense:m=33,n=50,k=160,dtype=uint8", {"way": _MMA}, r"IMMA\.16832\.U8\.S8"),
        (
            "matmul:m=130,n=72,k=264,dtype=bfloat16",
            {"way": _WGMMA, "stages": 3, "overlaps": 1, "depth": 64, "warps1": 2, "chunks": 1},
            r"HGMMA\.64x\d+x16\.F32\.BF16",
        ),
        ("batch_matmul:b=2,m=40,n=36,k=64,dtype=int8", {"way": _WGMMA}, r"IGMMA\S*S8\.S8"),
    ],
)
def test_a_pipelined_product_has_its_instruction_and_is_right(
    bench, operator, decisions, instruction
):
    if decisions["way"] == _WGMMA and bench.hardware.gpu.capability != 90:
        pytest.skip("only Hopper has WGMMA")
    function = kernels.parse_operator(operator)
    (trace,) = random_traces(function, 1, bench.hardware, **decisions)

    assert re.search(instruction, gpus.disassemble(bench.build(function, trace)))
    assert_right(bench, function, [trace])


def test_stock_tvm_builds_a_pipelined_trace_as_an_ordinary_schedule(bench, monkeypatch):
    function = kernels.parse_operator("matmul:m=40,n=48,k=256,dtype=float16")
    (trace,) = random_traces(function, 1, bench.hardware, way=_MMA, chunks=2)
    monkeypatch.setattr(traces, "pipelined", lambda module: module)

    assert "tunefleet::" not in gpus.source_of(function, trace, bench.hardware)
    assert_right(bench, function, [trace])


def test_constant_bytes_are_turned_ahead_of_time(bench):
    sizes = {"m": 32, "n": 48, "k": 64}
    (function,) = kernels.parse(op="matmul", params=sizes, dtype="int8", constants=["B"])
    (trace,) = random_traces(function, 1, bench.hardware, way=_MMA)

    assert [each.shape for each in bench.build(function, trace).packed] == [(48, 64)]
    assert "::put<" not in gpus.source_of(function, trace, bench.hardware)
    assert_right(bench, function, [trace])


def test_static_and_dynamic_shared_memory_may_pass_48_kib_together(bench):
    function = kernels.parse_operator("matmul:m=32,n=80,k=128")

    def write(schedule):
        block = schedule.get_sblock("C")
        rows, _, _ = schedule.get_loops(block)
        grid, threads = schedule.split(rows, [None, 32])
        schedule.bind(grid, "blockIdx.x")
        schedule.bind(threads, "threadIdx.x")
        for position, scope in enumerate(["shared", "shared.dyn"]):
            schedule.compute_at(copy := schedule.cache_read(block, position, scope), threads)
            elements = schedule.fuse(*schedule.get_loops(copy)[-2:])
            schedule.bind(schedule.split(elements, [None, 32])[1], "threadIdx.x")

    trace = kernels.trace_of(function, write)

    assert bench.build(function, trace).usage[0].shared_bytes == 16 << 10
    assert_right(bench, function, [trace])


def test_a_shape_that_tensor_cores_cannot_take_gets_plain_rules(bench):
    function = kernels.parse_operator("matmul:m=7,n=5,k=3,dtype=float16")
    found = random_traces(function, 1, typical_gpu(75), way=1)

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


@pytest.mark.parametrize(
    ("workload", "decisions", "instruction"),
    [
        ("matmul:m=1..70,n=40,k=48", {"0.0.way": _FMA}, "LDGSTS"),
        ("batch_matmul:b=1..3,m=20,n=1..40,k=1..50,dtype=float16", {"0.0.way": _MMA}, "HMMA"),
        (
            "conv2d:h=3..9,w=3..12,ci=8,co=16,kh=3,kw=3,padding=1,stride=2",
            {"0.0.way": _FMA},
            "LDGSTS",
        ),
        ("softmax:m=1..9,n=1..300", {"sketch": 1, "1.0.holds": 1, "1.0.width": 64}, "SHFL"),
    ],
)
def test_one_library_is_right_throughout_its_ranges(bench, workload, decisions, instruction):
    spec = parse(WorkloadSpec, read_operator(workload))
    parsed = parse_ranged(steps.ParseRequest(spec, workload, None))
    stored = RangedFunction.model_validate_json(parsed.model.module_json)
    function, terms = (
        stored.function,
        gpus.request_for(parsed.functions[0], hardware=bench.hardware),
    )
    tuned = tuple(steps.TunedSize(sizes, decisions) for sizes in function.tasks.values())
    kernel = steps.RangedBuild(function.module_json, bench.hardware, function.ranges, tuned)
    sources = tuple(replace(terms, module_json=probe.module_json) for probe in stored.probes)

    library, *references = build_library(
        steps.RangedLibraryBuild(kernel, sources, cuda=terms.cuda)
    ).values()
    reply = bench.device.check_ranged(RangedCheck(library, stored.probes, references, None, 0, 60))

    assert instruction in gpus.disassemble(library)
    assert reply.mismatch is None
