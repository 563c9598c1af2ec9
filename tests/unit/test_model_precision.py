"""A model in bfloat16 rounds what it says it does, and its check is as strict as any other."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import te, tirx

from tests.support import kernels, onnx_models
from tests.support.onnx_models import model
from tests.unit.test_model_check import npz, number, off_by, plant
from tunefleet.compiler import reference, rounding, traces
from tunefleet.core import model_files
from tunefleet.core.tensors import to_bfloat16
from tunefleet.errors import BadInput
from tunefleet.models.single_nodes import CannotStep, NodeRunner
from tunefleet.protocol.spec import parse_job
from tunefleet.ranged.objects import compile_ranged
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose
from tunefleet.session_library.instructions import needed_features

slow = pytest.mark.slow


def attention(tokens, depth, shares="Tanh"):
    """With a softmax it is one kernel, which stays float32."""
    return model(
        f"(float[1,{tokens},{2 * depth}] x) => (float[1,{tokens},2,{depth}] y)",
        f"""
        p = MatMul (x, w) q = Reshape (p, heads)
        rows = Transpose <perm = [0, 2, 1, 3]> (q) columns = Transpose <perm = [0, 2, 3, 1]> (q)
        scores = MatMul (rows, columns) shares = {shares} (scores)
        mixed = MatMul (shares, rows) y = Transpose <perm = [0, 2, 1, 3]> (mixed)
        """,
        w=(2 * depth, 2 * depth),
        heads=np.array([1, tokens, 2, depth]),
    )


ATTENTION = attention(17, 16)
LAYER = model("(float[24,65] x) => (float[24,48] y)", "y = MatMul (x, w)", w=(65, 48))
CONVOLUTIONS = model(
    "(float[1,3,12,12] x) => (float[1,10] y)",
    """
    shallow = Conv <pads = [1, 1, 1, 1]> (x, w0)
    wide = Conv <pads = [1, 1, 1, 1]> (shallow, w1, b1)
    normed = BatchNormalization (wide, gamma, beta, mean, var) r = Relu (normed)
    depthwise = Conv <group = 32> (r, w2)
    strided = Conv <strides = [2, 2]> (depthwise, w3)
    pooled = GlobalAveragePool (strided) flat = Flatten (pooled)
    y = Gemm <transB = 1> (flat, w4, b4)
    """,
    opset=9,
    **dict.fromkeys(("b1", "gamma", "beta", "mean", "var"), (32,)),
    w0=(16, 3, 3, 3),
    w1=(32, 16, 3, 3),
    w2=(32, 1, 3, 3),
    w3=(16, 32, 1, 1),
    w4=(10, 16),
    b4=(10,),
)
ODDITIES = model(
    "(float[16,16] x) => (float[16,16] y)",
    """
    square = Gemm (x, x, x) scaled = Gemm <alpha = 0.3> (square, w)
    left = MatMul (w, scaled) shifted = Add (left, w)
    once = MatMul (shifted, w) twice = MatMul (shifted, w) y = Mul (once, twice)
    """,
    w=(16, 16),
)


def in_bfloat16(source, *samples):
    """For a CPU whose kernels are all tuned."""
    return onnx_models.parse(source, *samples, precision="bf16", features=())


def products_of(parsed):
    return {n for s in parsed.model.plan.sites for one in s.implementations for n in one.rounds}


def reply_for(source, *samples):
    parsed = in_bfloat16(source, *samples)
    return onnx_models.checked(parsed, onnx_models.build(parsed))


@slow
def test_kernels_and_weights_round_alike():
    halves = np.arange(1 << 16, dtype="uint32")[:, None] << 16
    values = (halves + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")).view("float32")
    x = te.placeholder(values.shape)
    y = te.compute(values.shape, lambda *i: rounding.to_bfloat16(x(*i)).astype("float32"))
    kernel = tirx.build(te.create_prim_func([x, y]), kernels.HARDWARE.target)

    ours = kernels.run(kernel, values, np.empty_like(values))

    np.testing.assert_array_equal(ours, to_bfloat16(values).astype("float32"))
    ties_and_a_denormal = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1e-38], "float32")
    assert to_bfloat16(ties_and_a_denormal).tolist() == [1, 1 + 2**-6, 0]


@slow
def test_the_library_and_its_kernels_reference_both_sum_rounded_operands():
    parsed = in_bfloat16(LAYER)
    (function,), x = parsed.functions, onnx_models.inputs_of(parsed)["x"]
    w = np.frombuffer(LAYER.graph.initializer[0].raw_data, "float32").reshape(65, 48)
    left, right = (to_bfloat16(each).astype("float64") for each in (x, w))

    folder = onnx_models.build(parsed, kernels=onnx_models.first_guesses(parsed), for_stock=True)
    widened = tirx.build(reference.widen(function.module_json), kernels.HARDWARE.target)

    exact = kernels.run(widened, x.astype("float64"), right, np.empty((24, 48)))
    np.testing.assert_allclose(exact, left @ right, rtol=0, atol=1e-13)
    for load in (onnx_models.runner_for, onnx_models.in_stock_tvm):
        np.testing.assert_allclose(load(folder)(x)[0], exact, rtol=0, atol=1e-6)
    assert np.abs(exact - x @ w).max() > 1e-3
    assert (folder / model_files.SESSION_WEIGHTS).stat().st_size < 0.6 * w.nbytes


@slow
@pytest.mark.parametrize(
    ("source", "products"),
    [
        (ATTENTION, {"p", "scores", "mixed"}),
        (attention(17, 16, "Softmax"), {"p"}),
        (CONVOLUTIONS, {"wide", "strided", "y"}),
        (ODDITIES, {"square", "scaled", "left", "once", "twice"}),
    ],
    ids=["products of inputs", "attention", "convolutions", "oddities"],
)
def test_every_implementation_passes_the_check_which_reports_the_loss(source, products):
    parsed = in_bfloat16(source)
    counts = [len(site.implementations) for site in parsed.model.plan.sites]
    guesses = onnx_models.first_guesses(parsed)

    assert products_of(parsed) == products
    for turn in range(max(counts)):
        choices = [turn % count for count in counts]
        folder = onnx_models.build(parsed, choices, guesses)
        reply = onnx_models.checked(parsed, folder, choices=choices)
        assert (reply.mismatch, reply.notes) == (None, ())
        assert 1e-4 < reply.relative_error < 3e-2


@slow
@pytest.mark.parametrize("source", [LAYER, attention(197, 64), onnx_models.two_convolutions()])
def test_the_first_guesses_have_the_instruction_and_a_reference_in_float64(source):
    rounded = [function for function in in_bfloat16(source).functions if "bf16" in function.name]

    assert rounded
    for function in rounded:
        request = SearchRequest(
            function.module_json, kernels.ZEN_4, 1, 0, constants=function.constants
        )
        module = traces.scheduled(kernels.module_of(function), propose(request)[0].trace)
        assert "vdpbf16ps" in tirx.build(module, kernels.ZEN_4.target).inspect_source("s")
        assert "bfloat16" in tvm.ir.save_json(reference.widen(function.module_json))


@slow
def test_a_range_of_sizes_has_the_instruction_and_passes_the_check(tmp_path):
    source = model(
        "(float[n,33] x) => (float[n,33] y)",
        "p = MatMul (x, w) t = Transpose (p) scores = MatMul (p, t) y = MatMul (scores, p)",
        w=(33, 33),
    )
    dims = {"n": {"min": 1, "max": 99}}
    parsed = onnx_models.parse(source, precision="bf16", features=(), dims=dims)
    guesses = onnx_models.first_guesses(parsed)

    reply = onnx_models.checked(parsed, onnx_models.build(parsed, kernels=guesses))

    assert products_of(parsed) == {"p", "scores", "y"}
    assert (reply.mismatch, reply.notes) == (None, ())
    for request in guesses.values():
        code = tmp_path / "kernel.o"
        code.write_bytes(compile_ranged(replace(request, hardware=kernels.ZEN_4)).code)
        assert "avx512_bf16" in {
            each.name for each in needed_features([code], kernels.ZEN_4.target)
        }


def truncated(value):
    bits = tirx.reinterpret("uint32", value) >> tirx.const(16, "uint32")
    return tirx.reinterpret("bfloat16", bits.astype("uint16"))


@slow
@pytest.mark.parametrize("fault", ["truncates", "never rounds", "is off by less than the rounding"])
def test_a_fault_that_bfloat16_would_hide_is_caught(monkeypatch, fault):
    if fault == "truncates":
        monkeypatch.setattr(rounding, "to_bfloat16", truncated)
    elif fault == "never rounds":
        monkeypatch.setattr(rounding, "to_bfloat16", lambda value: value.astype("bfloat16"))
    else:
        plant(monkeypatch, "Softmax", off_by(1.001))

    reply = reply_for(attention(17, 16, "Softmax"))

    assert "it first differs from onnxruntime" in reply.mismatch


@slow
def test_a_library_that_rounds_unasked_fails():
    parsed = in_bfloat16(LAYER)
    unrounded = replace(onnx_models.parse(LAYER), files=parsed.files)

    assert "MatMul node" in onnx_models.checked(unrounded, onnx_models.build(parsed)).mismatch


@slow
def test_a_model_that_cannot_be_stepped_through_is_not_passed(monkeypatch):
    def refuse(*_):
        raise CannotStep("no")

    monkeypatch.setattr(NodeRunner, "_session_for", refuse)

    assert "cannot be checked in bfloat16" in reply_for(LAYER).mismatch


@slow
def test_a_large_loss_is_a_warning():
    source = model(
        "(float[4,16] x) => (float[4,16] y)",
        "same = MatMul (x, identity) y = Sub (same, far)",
        identity=np.eye(16, dtype="float32"),
        far=number(1000),
    )

    reply = reply_for(source, npz(x=np.linspace(1000, 1001, 64).reshape(4, 16)))

    assert (reply.mismatch, reply.relative_error) == (None, 1)
    assert reply.notes[0].startswith("bfloat16 changes output 'y' by up to 100%")


@slow
def test_a_random_model_whose_sizes_rounding_changes_is_checked_and_warned_of():
    """The first sample's sum is 8.02, and 8 once its terms are rounded."""
    source = model(
        "(float[1,8] x) => (float[?] y)",
        """
        p = MatMul (x, w) total = ReduceMax <keepdims = 0> (p) length = Ceil (total)
        steps = Range (zero, length, one) noise = RandomNormalLike (steps) y = Add (steps, noise)
        """,
        w=np.full((8, 4), 1, "float32"),
        zero=number(0),
        one=number(1),
    )
    samples = (npz(x=np.full((1, 8), value, "float32")) for value in (1.003, 1.3))

    reply = reply_for(source, *samples)

    assert reply.mismatch is None
    assert reply.notes[0].startswith("bfloat16 changes output 'y' in its shape")


@slow
def test_precision_changes_only_when_it_is_asked_for_and_can():
    unasked = onnx_models.parse(LAYER)
    shallow = in_bfloat16(model("(float[9,3] x) => (float[9,8] y)", "y = MatMul (x, w)", w=(3, 8)))

    assert not products_of(unasked) | products_of(shallow)
    assert "bfloat16" not in unasked.functions[0].module_json
    assert (unasked.model.plan.gains_from_bfloat16, unasked.model.warnings) == (True, [])
    assert not shallow.model.plan.gains_from_bfloat16
    assert "its precision is unchanged" in shallow.model.warnings[0]


@pytest.mark.parametrize(
    ("workload", "precision", "message"),
    [
        ({"onnx": "id"}, "int4", "precision: should be 'model', 'bf16', 'int8' or 'auto'"),
        ({"onnx": "id"}, "int8", "give --inputs"),
        ({"onnx": "id", "inputs": ["a", "b"]}, "auto", "needs 'max_error'"),
        ({"op": "softmax", "params": {"m": 2, "n": 2}}, "bf16", "goes only with a model"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(workload, precision, message):
    with pytest.raises(BadInput, match=message):
        parse_job({"workloads": [workload], "precision": precision})


@pytest.mark.parametrize(
    ("inputs", "fields", "message"),
    [
        (["a", "a"], {"precision": "auto", "max_error": 0.01}, "at least two that differ"),
        (["a", "b"], {"precision": "int8", "max_error": 0.01}, "goes only with precision 'auto'"),
        (["a", "b"], {"precision": "auto", "max_error": 0}, "max_error"),
        (["a", "b"], {"precision": "auto", "max_error": float("nan")}, "max_error"),
    ],
)
def test_a_limit_on_the_error_that_cannot_be_kept_is_refused(inputs, fields, message):
    with pytest.raises(BadInput, match=message):
        parse_job({"workloads": [{"onnx": "id", "inputs": inputs}], **fields})
