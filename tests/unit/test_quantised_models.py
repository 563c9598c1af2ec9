"""A file with QuantizeLinear and DequantizeLinear around its layers runs on bytes."""

import numpy as np
import onnx
import pytest
import tvm
from tvm import tirx

from tests.support import kernels, onnx_models
from tests.support.instructions import instructions_in
from tests.support.onnx_models import model
from tunefleet.compiler import traces
from tunefleet.core import isas
from tunefleet.core.hardware import BYTE_DOT
from tunefleet.models.unsigned_bytes import make_unsigned
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)


def steps(*shape):
    return RNG.integers(-128, 128, shape).astype("int8")


def scales(*shape):
    return np.asarray(RNG.uniform(0.001, 0.002, shape), "float32")


def residual_network(dtype):
    def through_bytes(name, n):
        there = f"{name}q = QuantizeLinear ({name}, s{n}, z{n})"
        return f"{there} {name}d = DequantizeLinear ({name}q, s{n}, z{n})"

    middle = 128 * (dtype == "uint8")
    return model(
        "(float[1,3,9,9] x) => (float[1,16,9,9] y)",
        f"""
        k0 = DequantizeLinear <axis = 0> (w0, u0) k1 = DequantizeLinear <axis = 0> (w1, u1)
        k2 = DequantizeLinear <axis = 0> (w2, u2) k3 = DequantizeLinear <axis = 0> (w3, u3)
        {through_bytes("x", 0)} a = Conv <pads = [1, 1, 1, 1]> (xd, k0, bias)
        {through_bytes("a", 1)} b = Conv (ad, k1)
        {through_bytes("b", 2)} c = Conv (bd, k2)
        {through_bytes("c", 3)} e = Conv <group = 16, pads = [1, 1, 1, 1]> (cd, k3)
        {through_bytes("e", 4)} y = Add (ed, ad)
        """,
        bias=(16,),
        w0=steps(16, 3, 3, 3),
        w1=steps(16, 16, 1, 1),
        w2=steps(16, 16, 1, 1),
        w3=steps(16, 1, 3, 3),
        **{f"u{n}": scales(16) for n in range(4)},
        **{f"s{n}": np.array(0.01 / (1 + n), "float32") for n in range(5)},
        **{f"z{n}": np.array(middle + 3 * n - 7, dtype) for n in range(5)},
    )


def sums_in(parsed):
    """The type of the second operand of each product that may be chosen."""
    functions = onnx_models.program_of(parsed).functions.items()
    products = (f.module_json for name, f in functions if name.startswith(("conv", "matmul")))
    return {str(tvm.ir.load_json(text)["main"].params[1].dtype) for text in products}


@pytest.mark.parametrize(
    ("dtype", "features", "weights"),
    [
        ("int8", (BYTE_DOT,), {"int8"}),
        ("uint8", (BYTE_DOT,), {"int8"}),
        ("uint8", (), {"int8", "int16"}),
    ],
)
def test_convolutions_multiply_bytes_and_store_no_floats_between_them(dtype, features, weights):
    source = residual_network(dtype)
    parsed = onnx_models.parse(source, features=features)
    sites, inputs = parsed.model.plan.sites, onnx_models.inputs_of(parsed)
    guesses, tensors = onnx_models.first_guesses(parsed), onnx_models.program_of(parsed).tensors
    (exact,) = onnx_models.unoptimised(source).run(None, inputs)

    assert sums_in(parsed) == weights
    assert {tensors[site.output].dtype for site in sites[:-1]} == {"uint8"}
    pointwise = [
        s.implementations[0].kernel for s in sites if "conv1x1" in s.implementations[0].kernel
    ]
    assert len(pointwise) == 2 > len(set(pointwise))
    for turn in range(max(len(site.implementations) for site in sites)):
        choices = [turn % len(site.implementations) for site in sites]
        folder = onnx_models.build(parsed, choices, guesses)
        assert onnx_models.checked(parsed, folder).mismatch is None
        gaps = np.abs(onnx_models.runner_for(folder)(inputs["x"])[0] - exact)
        assert gaps.max() < 0.008
        assert np.mean(gaps > 1e-5) < 0.02


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("scale", "zero"), [(0.25, 3), (0.5, 3), (0.25, 0), (-0.25, 3)])
def test_bytes_are_pooled_moved_and_joined_as_they_are(dtype, scale, zero):
    """These scales put many values halfway between two bytes, where they go to the even one."""
    source = model(
        f"({dtype}[1,4,6,6] x, {dtype}[1,3,9] v) => ({dtype}[1,7,9] y, float[1,4,9] f)",
        """
        a = DequantizeLinear (x, s, z) p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        r = Reshape (p, shape) q = QuantizeLinear (r, t, u) f = DequantizeLinear (q, t, u)
        b = DequantizeLinear (v, s, z) j = Concat <axis = 1> (f, b) y = QuantizeLinear (j, half, z)
        """,
        shape=np.array([1, 4, 9]),
        s=np.float32(scale),
        z=np.array(zero, dtype),
        t=np.float32(0.25),
        u=np.array(3, dtype),
        half=np.float32(0.5),
    )
    feed = {"x": steps(1, 4, 6, 6).view(dtype), "v": steps(1, 3, 9).view(dtype)}
    parsed = onnx_models.parse(source)
    tensors, guesses = onnx_models.program_of(parsed).tensors, onnx_models.first_guesses(parsed)

    ours = onnx_models.runner_for(onnx_models.build(parsed, kernels=guesses))(*feed.values())

    for mine, exact in zip(ours, onnx_models.unoptimised(source).run(None, feed), strict=True):
        np.testing.assert_array_equal(mine, exact, strict=True)
    (pool,) = (s for s in parsed.model.plan.sites if "max_pool" in s.implementations[0].kernel)
    assert tensors[pool.inputs[0]].dtype == (dtype if scale > 0 else "float32")


def test_unsigned_bytes_change_no_float():
    source = residual_network("int8")
    changed = onnx.ModelProto.FromString(source.SerializeToString())
    feed = {"x": RNG.uniform(-2, 2, (1, 3, 9, 9)).astype("float32")}

    make_unsigned(changed.graph)

    assert changed != source
    np.testing.assert_array_equal(
        *(onnx_models.unoptimised(each).run(None, feed) for each in (source, changed))
    )


@pytest.mark.parametrize(
    ("call", "axis", "input_axis", "dtype"),
    [
        ("MatMul", 1, None, "int8"),
        ("Gemm <transB = 1, alpha = 0.5>", 0, None, "int8"),
        ("MatMul", 0, None, "float32"),
        ("Gemm <transB = 1>", 1, None, "float32"),
        ("MatMul", 1, 1, "float32"),
    ],
)
def test_a_matmul_takes_bytes_unless_a_scale_changes_along_its_sums(call, axis, input_axis, dtype):
    size = () if input_axis is None else (20,)
    source = model(
        "(int8[20,20] x) => (float[20,20] y)",
        f"a = DequantizeLinear (x, s, z) b = DequantizeLinear <axis = {axis}> (w, u, c) "
        f"y = {call} (a, b)",
        s=scales(*size),
        z=np.asarray(steps(*size)),
        w=steps(20, 20),
        u=scales(20),
        c=steps(20),
    )
    parsed, feed = onnx_models.parse(source, features=(BYTE_DOT,)), {"x": steps(20, 20)}

    run = onnx_models.runner_for(onnx_models.build(parsed))

    assert sums_in(parsed) == {dtype}
    (exact,) = onnx_models.unoptimised(source).run(None, feed)
    np.testing.assert_allclose(run(feed["x"])[0], exact, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("in_stock", [False, True])
@pytest.mark.parametrize(
    ("hardware", "instruction", "can_run"),
    [
        (kernels.ZEN_4, "vpdpbusd", BYTE_DOT in kernels.HARDWARE.features),
        (
            isas.restrict(kernels.ZEN_4, "x86-64-v3"),
            "vpmaddwd",
            "x86-64-v3" in kernels.HARDWARE.isas,
        ),
    ],
    ids=["vnni", "avx2"],
)
def test_the_largest_bytes_do_not_saturate(hardware, instruction, can_run, in_stock):
    function = kernels.parse_operator("dense:m=12,n=64,k=256,dtype=uint8")
    (best,) = propose(SearchRequest(function.module_json, hardware, 1, 0, constants=(1,)))
    module = kernels.module_of(function)
    module = (
        traces.replay(module, best.trace).mod if in_stock else traces.scheduled(module, best.trace)
    )

    built = tirx.build(module, hardware.target)

    assert instruction in built.inspect_source("s")
    if instruction == "vpdpbusd":
        assert ("vpaddd" in built.inspect_source("s")) == in_stock
    if not can_run:
        pytest.skip(f"{instruction} is in the binary, but this CPU cannot run it")
    x = RNG.choice(np.array([0, 1, 254, 255, 255], "uint8"), (12, 256))
    w = RNG.choice(np.array([-128, -128, -1, 127, 127], "int8"), (64, 256))
    ours = kernels.run(built, x, w, np.empty((12, 64), "int32"))
    np.testing.assert_array_equal(ours, x.astype("int32") @ w.astype("int32").T)


@pytest.mark.parametrize("rows", [[12], {"min": 1, "max": 40}], ids=["fixed", "ranged"])
def test_without_vnni_the_largest_bytes_are_widened_once_and_do_not_saturate(rows):
    w = RNG.choice(np.array([-128, -128, -1, 127, 127], "int8"), (256, 64))
    x = RNG.choice(np.array([0, 1, 254, 255, 255], "uint8"), (12, 256))
    source = model("(uint8[n,256] x) => (int32[n,64] y)", "y = MatMulInteger (x, w)", w=w)
    parsed = onnx_models.parse(source, features=(), dims={"n": rows})

    folder = onnx_models.build(parsed, kernels=onnx_models.first_guesses(parsed))

    assert sums_in(parsed) == {"int16"}
    np.testing.assert_array_equal(onnx_models.runner_for(folder)(x)[0], x.astype("int32") @ w)
    if kernels.HARDWARE.architecture == "x86_64":
        listing = " ".join(instructions_in(folder / "model_session.so"))
        assert "pmaddwd" in listing or "vpdpwssd" in listing
