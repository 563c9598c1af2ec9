"""Models for a GPU, built, checked and run in a session: emulated, and on a GPU if any."""

import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support import gpus, onnx_models
from tests.support.emulated_gpu import EmulatedGpus
from tests.unit.test_lowering import branching
from tests.unit.test_model_ranges import encoder
from tunefleet.models import assembly
from tunefleet.protocol.steps import CudaBuild, ModelBuild

pytestmark = pytest.mark.slow

_MMA = 4


def layers(kind="float"):
    dtype = {"float": "float32"}.get(kind, kind)
    rng = np.random.default_rng(0)
    shapes = {"k": (16, 8, 3, 3), "w": (144, 16)}
    weights = {n: rng.uniform(-0.3, 0.3, shape).astype(dtype) for n, shape in shapes.items()}
    return onnx_models.model(
        f"({kind}[2,8,5,5] x) => ({kind}[2,16] y)",
        "c = Conv (x, k)\nr = Relu (c)\nf = Flatten (r)\ny = MatMul (f, w)",
        **weights,
    )


def assert_checked(bench, parsed, folder):
    reply = bench.device.check_model(onnx_models.check_request(parsed, folder))
    assert (reply.mismatch, reply.onnxruntime_latency_s) == (None, None)
    return reply


@pytest.mark.parametrize(
    ("kind", "precision", "instruction", "errors"),
    [
        ("float16", "model", r"HMMA\.16816\.F32 ", (0, 5e-3)),
        ("float", "bf16", r"HMMA\.16816\.F32\.BF16", (1e-4, 3e-2)),
        ("float", "int8", r"IMMA\.16832\.U8\.S8", (1e-4, 8e-2)),
    ],
)
def test_a_models_products_reach_tensor_cores(bench, kind, precision, instruction, errors):
    x = np.random.default_rng(1).uniform(-1, 1, (2, 8, 5, 5))
    np.savez(sample := io.BytesIO(), x=x.astype("float32"))
    samples = [sample.getvalue()] * (precision == "int8")
    parsed = onnx_models.parse(layers(kind), *samples, precision=precision, for_cpu=False)

    folder = bench.build_model(parsed, way=_MMA, chunks=2, sketch=0)

    kernels = gpus.disassemble((folder / "model.so").read_bytes()).split("\n.text.")
    assert sum(bool(re.search(instruction, kernel)) for kernel in kernels) == 2
    assert errors[0] <= assert_checked(bench, parsed, folder).relative_error < errors[1]


_IN_A_SESSION = """
import json, sys
import numpy as np
import tvm
from tunefleet_runtime import InvalidArgument, Session
session, found = Session(sys.argv[1]), []
for feed in json.loads(sys.argv[2]):
    try:
        found.append(session.run(None, feed)[0].tolist())
    except InvalidArgument as error:
        found.append(str(error))
print(json.dumps([session.get_providers(), vars(session.get_inputs()[0]), found]))
"""


def test_a_session_runs_it_again_and_again_and_refuses_bad_inputs(bench):
    source = onnx_models.model(
        "(int64[3] ids) => (float[3,8] y)",
        "e = Gather (table, ids)\na = MatMul (e, v)\nh = Gemm (a, w, b)\ny = Softmax (h)",
        table=(10, 256),
        v=(256, 256),
        w=(256, 8),
        b=(8,),
    )
    parsed = onnx_models.parse(source, for_cpu=False)
    good = [{"ids": [1, 2, 3]}, {"ids": [9, 0, -1]}, {"ids": [4, 4, 5]}]
    bad = [{"ids": [1, 10, 2]}, {"ids": [1, 2]}, {"ids": [0.5, 1, 2]}, {"id": [1]}, {}]
    folder = bench.build_model(parsed, way=3, chunks=2, sketch=0)

    providers, port, found = json.loads(bench.python(_IN_A_SESSION, folder, json.dumps(good + bad)))

    assert providers == ["CUDAExecutionProvider"]
    assert port == {"name": "ids", "shape": [3], "type": "tensor(int64)"}
    for feed, ours in zip(good, found, strict=False):
        (expected,) = onnx_models.unoptimised(source).run(None, feed)
        np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-6)
    causes = "index 10, which is out of range", "shape [2]", "holds float64", "unknown", "missing"
    assert all(cause in error for cause, error in zip(causes, found[len(good) :], strict=True))


def test_kernels_without_a_schedule_get_dlights(bench, monkeypatch):
    parsed = onnx_models.parse(layers(), for_cpu=False)
    monkeypatch.setattr(gpus, "random_traces", lambda *_: [])

    assert_checked(bench, parsed, bench.build_model(parsed))


def test_one_library_serves_every_size_in_its_range(bench):
    source, rng = encoder(), np.random.default_rng(0)
    parsed = onnx_models.parse(source, for_cpu=False, dims={"tokens": {"min": 1, "max": 40}})
    *good, long = (
        {"ids": rng.integers(0, 7, (1, n)).tolist(), "mask": [[1] * n]} for n in (1, 8, 33, 40, 41)
    )
    feeds = json.dumps([*good, long, good[1] | {"mask": [[1]]}])
    folder = bench.build_model(parsed)

    _, port, (*found, too_long, unequal) = json.loads(bench.python(_IN_A_SESSION, folder, feeds))

    assert port["shape"] == [1, None]
    for feed, ours in zip(good, found, strict=True):
        (expected,) = onnx_models.unoptimised(source).run(None, feed)
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)
    assert "has the size 41 on axis 1, but the model was tuned for 1..40" in too_long
    assert "axis 1 of 'ids' has the size 8" in unequal
    assert_checked(bench, parsed, folder)


_WITHOUT_A_TOOLKIT = """
import sys
from tunefleet_runtime import CannotLoad, Session
try:
    Session(sys.argv[1])
except CannotLoad as error:
    print(error)
import tvm
print(tvm.get_global_func("device_api.cuda", allow_missing=True) is not None)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libcudart" in line})
"""


def test_a_session_gives_tvm_the_cuda_runtime_of_nvidias_wheel(tmp_path):
    parsed, emulated = onnx_models.parse(layers(), for_cpu=False), EmulatedGpus(tmp_path)
    choice = onnx_models.choice_of(parsed, [0] * len(parsed.model.plan.sites))
    assembly.build_model(ModelBuild(choice, gpus.H100.target, cuda=CudaBuild("nvrtc", 48 << 10)))
    emulated.without_a_runtime()

    command = [sys.executable, "-c", _WITHOUT_A_TOOLKIT, choice.weights.parent]
    printed = subprocess.check_output(command, env=os.environ | emulated.environment, text=True)

    # NVIDIA's own runtime finds no GPU behind the stand-in for its driver.
    refusal, has_cuda, runtime = printed.splitlines()
    assert (refusal, has_cuda) == (
        "the model is for a GPU, and CUDA sees none; see `nvidia-smi`",
        "True",
    )
    assert re.fullmatch(r"\S+/site-packages/nvidia/\S+/libcudart.so.13", runtime)


def attention(kind, tokens):
    """With a mask that hides the first tile of keys."""
    dtype, hidden = {"float": "float32"}.get(kind, kind), np.arange(tokens) < 20
    sizes = f"{kind}[2,{tokens},3,24]"
    return onnx_models.model(
        f"({sizes} q, {sizes} k, {sizes} v) => ({sizes} y)",
        """
        a = Transpose <perm = [0, 2, 1, 3]> (q)
        b = Transpose <perm = [0, 2, 3, 1]> (k)
        c = Transpose <perm = [0, 2, 1, 3]> (v)
        s = MatMul (a, b)
        t = Mul (s, scale)
        m = Add (t, mask)
        p = Softmax (m)
        o = MatMul (p, c)
        y = Transpose <perm = [0, 2, 1, 3]> (o)
        """,
        scale=np.array(1.5, dtype),
        mask=np.where(hidden, -np.inf, 0).astype(dtype),
    )


@pytest.mark.parametrize(("kind", "instruction"), [("float", "FFMA"), ("float16", "HMMA")])
def test_attention_is_one_kernel_that_is_right(bench, kind, instruction):
    parsed = onnx_models.parse(attention(kind, 45), for_cpu=False)
    (function,) = parsed.functions
    fused = {"sketch": 2, "keys": 16, "warps": 2}
    (trace,) = gpus.random_traces(function, 1, bench.hardware, **fused)
    library = bench.build(function, trace)

    assert len(library.usage) == 1
    assert instruction in gpus.disassemble(library)
    assert bench.establish(function).default.outcome == bench.measure(trace).outcome == "ok"
    assert_checked(bench, parsed, bench.build_model(parsed, **fused))


def reordering():
    """A scan and a scatter have no schedule, and the last step is only a reshape."""
    return onnx_models.model(
        "(float[4,8] x) => (float[2,16] y)",
        "s = CumSum (x, axis)\nt = ScatterND (s, rows, updates)\ny = Reshape (t, shape)",
        axis=np.array(1),
        rows=np.array([[2], [0]]),
        updates=(2, 8),
        shape=np.array([2, 16]),
    )


@pytest.mark.parametrize(
    ("source", "flags"), [(reordering, [{}]), (branching, [{"flag": True}, {"flag": False}])]
)
def test_what_no_search_schedules_runs_on_the_gpu_too(bench, source, flags):
    x = np.linspace(-1, 1, 32, dtype="float32").reshape(4, 8)
    feeds = [{"x": x.tolist()} | flag for flag in flags]
    folder = bench.build_model(onnx_models.parse(source(), for_cpu=False))

    *_, found = json.loads(bench.python(_IN_A_SESSION, folder, json.dumps(feeds)))

    for flag, ours in zip(flags, found, strict=True):
        feed = {"x": x} | {name: np.array(value) for name, value in flag.items()}
        (expected,) = onnx_models.unoptimised(source()).run(None, feed)
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


def test_a_model_with_a_nonzero_is_not_for_a_gpu():
    source = onnx_models.model("(float[4] x) => (int64[1,n] y)", "y = NonZero (x)")

    assert "a NonZero" in onnx_models.parse(source, for_cpu=False).model.obstacle


def test_the_default_keeps_a_reduction_apart_from_what_follows_it(bench, monkeypatch):
    monkeypatch.setattr(gpus, "random_traces", lambda *_, **__: [])
    source = onnx_models.model(
        "(int32[1,3,4] x) => (int64[3,4] y)",
        "a = ArgMax <keepdims = 0, select_last_index = 1> (x)\ny = Sub (w, a)",
        w=np.array(0),
    )
    folder = bench.build_model(onnx_models.parse(source, for_cpu=False))
    feeds = json.dumps([{"x": np.arange(12).reshape(1, 3, 4).tolist()}])

    *_, (ours,) = json.loads(bench.python(_IN_A_SESSION, folder, feeds))

    assert ours == [[0] * 4] * 3
