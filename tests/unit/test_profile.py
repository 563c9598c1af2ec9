"""A profile counts each call of a real run once, under the ONNX nodes behind it."""

import subprocess
import sys

import numpy as np
import pytest
import tvm

from tests.support import kernels, onnx_models
from tests.support.onnx_models import model
from tunefleet.search.analysis.work import work_of
from tunefleet_workers.measure.model_check.profiling import take_profile
from tunefleet_workers.measure.model_check.venues import LocalModel

BRANCHES = model(
    "(float[1,8,h,6] x, bool go) => (float[1,8,h,6] y, float[1,8,h,2] top)",
    """
    [layer] c = Conv (x, w) [norm] n = BatchNormalization (c, gamma, beta, mean, var)
    [act] r = Relu (n)
    y = Loop (turns, go, r) <body = turn (int64 i, bool on, float[1,8,h,6] a)
        => (bool still, float[1,8,h,6] b) { still = Identity (on) [inner] b = Tanh (a) }>
    [best] top, places = TopK (y, two)
    """,
    w=(8, 8, 1, 1),
    turns=np.array(3),
    two=np.array([2]),
    **dict.fromkeys(("gamma", "beta", "mean", "var"), (8,)),
)


@pytest.mark.slow
def test_the_calls_and_the_rest_add_up_to_the_run():
    folder = onnx_models.build(onnx_models.parse(BRANCHES, dims={"h": {"min": 2, "max": 50}}))
    feed = {"x": np.ones((1, 8, 40, 6), "float32"), "go": np.array(True)}

    profile = take_profile(LocalModel(folder), folder, feed, kernels.HARDWARE, budget_s=0)

    runs = {call.nodes: call.runs for call in profile.calls if call.nodes}
    assert runs == {("layer", "norm", "act"): 1, ("inner",): 3, ("best",): 1}
    assert profile.input_shapes["x"] == (1, 8, 40, 6)
    assert 0 < profile.unaccounted_s < profile.latency_s
    shares = sum(kernel.share for kernel in profile.kernels)
    assert shares + profile.unaccounted_s / profile.latency_s == pytest.approx(1)
    for call in profile.calls:
        assert call.bound is None if call.kernel == "top_k" else 0 < call.share_of_limit <= 1


def test_work_counts_a_products_terms_and_only_the_rows_that_a_gather_reads():
    body = "rows = Gather (table, ids) y = MatMul (rows, w)"
    source = model("(int64[30] ids) => (float[30,48] y)", body, table=(1000, 64), w=(64, 48))

    gather, matmul = (
        work_of(tvm.ir.load_json(function.module_json), function.constants)
        for function in onnx_models.parse(source).functions
    )

    assert (gather.products, gather.constant_bytes) == ({}, 30 * 64 * 4)
    assert (matmul.products, matmul.constant_bytes) == ({"float32": 30 * 64 * 48}, 64 * 48 * 4)
    assert matmul.all_bytes == 4 * (30 * 64 + 64 * 48 + 30 * 48)


def test_measuring_the_limits_in_a_started_process_keeps_all_its_threads():
    program = """if True:
        import os, tvm
        from tunefleet.compiler.patches.thread_pool import start_thread_pool
        cores = len(os.sched_getaffinity(0))
        start_thread_pool(), start_thread_pool()
        assert int(os.environ["TVM_NUM_THREADS"]) == cores
    """
    subprocess.run([sys.executable, "-c", program], check=True)
