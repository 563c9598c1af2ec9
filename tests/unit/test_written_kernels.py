"""The kernels that are written and not tuned are right at every size, for every CPU."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.kernels import HARDWARE
from tests.support.onnx_models import model
from tunefleet.core.hardware import BYTE_DOT
from tunefleet.core.model_choice import choose
from tunefleet.protocol import steps
from tunefleet.ranged.objects import compile_ranged
from tunefleet.session_library.instructions import needed_features
from tunefleet_runtime import Session

pytestmark = pytest.mark.slow

on_x86 = pytest.mark.skipif(HARDWARE.architecture != "x86_64", reason="it names an x86 CPU")
NARROW = HARDWARE.model_copy(
    update={"target": HARDWARE.target | {"mcpu": "nehalem", "mattr": []}, "features": ()}
    | {"vector_bits": 128, "vector_registers": 16, "cores": 3}
)
# LLVM splits these vectors, so their loops can be run on a CPU that has none so wide.
WIDE = HARDWARE.model_copy(update={"vector_bits": 512, "vector_registers": 32})


def numbers(*values, dtype="int64"):
    return np.array(values, dtype)


def written(parsed, hardware=HARDWARE):
    functions = onnx_models.program_of(parsed).functions
    return {
        name: steps.RangedBuild(
            each.module_json, hardware, each.ranges, (), each.constants, each.writer
        )
        for name, each in functions.items()
        if each.writer
    }


def assert_right(source, parsed, feeds, hardware=HARDWARE, error=2e-6):
    choices = choose(parsed.model.plan, {}).implementations
    session = Session(onnx_models.build(parsed, choices, written(parsed, hardware)))
    for feed in feeds:
        ours, theirs = session.run(None, feed), onnx_models.unoptimised(source).run(None, feed)
        for mine, exact in zip(ours, theirs, strict=True):
            scale = error * np.abs(np.nan_to_num(exact)).max(initial=0)
            np.testing.assert_allclose(mine, exact, rtol=0, atol=scale, strict=True)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def packed_heads(tokens):
    """As a vision transformer is exported: slices of one projection, each scaled before use."""
    return model(
        f"(float[2,{tokens},180] x, float[2,1,1,{tokens}] mask) => (float[2,{tokens},60] y)",
        """
        heads = Reshape (x, by_head)
        first = Transpose <perm = [0, 2, 1, 3]> (heads)
        q, k, v = Split <axis = 1> (first, thirds)
        turned = Transpose <perm = [0, 1, 3, 2]> (k)
        a = Mul (q, root) b = Mul (turned, root)
        scores = MatMul (a, b) masked = Add (scores, mask) shares = Softmax (masked)
        mixed = MatMul (shares, v)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed)
        y = Reshape (back, joined)
        """,
        by_head=numbers(0, 0, 9, 20),
        thirds=numbers(3, 3, 3),
        joined=numbers(0, 0, 60),
        root=np.float32(0.47),
    )


@pytest.mark.parametrize("hardware", [HARDWARE, WIDE], ids=["own", "wide"])
def test_attention_is_right_at_every_length(hardware):
    source = packed_heads("t")
    parsed = onnx_models.parse(source, dims={"t": {"min": 1, "max": 200}})
    lengths = (1, 2, 7, 15, 16, 17, 24, 25, 64, 65, 131)

    assert [each.writer for each in written(parsed).values()] == ["attention"]
    feeds = ({"x": normal(2, n, 180), "mask": 3 * normal(2, 1, 1, n)} for n in lengths)
    assert_right(source, parsed, feeds, hardware)


def test_attention_passes_the_check_and_runs_in_stock_tvm():
    source = packed_heads(37)
    parsed = onnx_models.parse(source)
    folder = onnx_models.build(parsed, kernels=onnx_models.first_guesses(parsed), for_stock=True)

    assert onnx_models.checked(parsed, folder).mismatch is None
    onnx_models.assert_matches_onnxruntime(folder, source, onnx_models.inputs_of(parsed))


@pytest.mark.parametrize("tokens", [1, 19])
def test_queries_may_share_their_keys_and_a_token_may_see_nothing(tokens):
    source = model(
        f"(float[1,6,{tokens},8] q, float[1,2,21,8] k, float[1,2,21,12] v, bool[{tokens},21] seen)"
        f" => (float[1,6,{tokens},12] y)",
        "y = Attention <softcap = 2.0> (q, k, v, seen)",
        opset=23,
    )
    parsed, seen = onnx_models.parse(source), normal(tokens, 21) > 0
    seen[1:2] = False
    feed = {"q": normal(1, 6, tokens, 8), "k": normal(1, 2, 21, 8), "v": normal(1, 2, 21, 12)}

    assert [*onnx_models.program_of(parsed).functions][:1] == [*written(parsed)]
    assert_right(source, parsed, [feed | {"seen": seen}])


def three_axes(between, outputs="float[4,18,8] y"):
    return model(
        f"(float[4,18,8] q, float[1,8,18] k, float[4,18,8] v) => ({outputs})",
        f"scores = MatMul (q, k) {between} y = MatMul (shares, v)",
        last=numbers(-1),
        second=numbers(1),
    )


@pytest.mark.parametrize(
    ("source", "is_fused"),
    [
        (
            three_axes("e = Exp (scores) total = ReduceSum (e, last) shares = Div (e, total)"),
            True,
        ),
        (three_axes("shares = Softmax <axis = 1> (scores)"), False),
        (three_axes("s = Softmax (scores) shares = Transpose <perm = [0, 2, 1]> (s)"), False),
        (
            three_axes(
                "total = ReduceSum <keepdims = 0> (scores, last) "
                "across = Unsqueeze (total, second) shares = Add (scores, across)"
            ),
            False,
        ),
        (three_axes("shares = Softmax (scores)", "float[4,18,8] y, float[4,18,18] shares"), False),
    ],
    ids=["own softmax", "down columns", "transposed", "a sum for each column", "shares wanted"],
)
def test_only_rows_that_stay_apart_are_fused(source, is_fused):
    parsed = onnx_models.parse(source)

    assert bool(written(parsed)) == is_fused
    assert_right(source, parsed, [onnx_models.inputs_of(parsed)])


def few_bits(bits, block, depth, columns, has_zeros):
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    weights = rng.integers(0, 256, (columns, blocks, block * bits // 8), "uint8")
    # The largest sums that 16 bits must hold.
    weights[0] = 255
    zeros = {"z": rng.integers(0, 256, (columns, -(-blocks * bits // 8)), "uint8")}
    return model(
        f"(float[2,t,{depth}] x, float[2,t,{columns}] skip) => (float[2,t,{columns}] y)",
        f"p = com.microsoft.MatMulNBits <K = {depth}, N = {columns}, bits = {bits}, "
        f"block_size = {block}, accuracy_level = 4> (x, w, s{', z' * has_zeros}) y = Add (p, skip)",
        w=weights,
        s=normal(columns, blocks) / 50,
        **zeros if has_zeros else {},
    )


@pytest.mark.parametrize(
    ("form", "hardware"),
    [
        ((4, 32, 96, 64, False), HARDWARE),
        ((4, 16, 40, 3, True), HARDWARE),
        ((4, 128, 256, 50, True), HARDWARE),
        ((8, 32, 64, 40, True), HARDWARE),
        pytest.param((4, 32, 72, 20, False), NARROW, marks=on_x86),
        pytest.param((8, 64, 128, 20, False), NARROW, marks=on_x86),
    ],
)
def test_weights_of_a_few_bits_are_right_for_any_number_of_rows(form, hardware):
    source, (depth, columns) = few_bits(*form), form[2:4]
    parsed = onnx_models.parse(source, dims={"t": {"min": 1, "max": 120}})
    feeds = [{"x": normal(2, n, depth), "skip": normal(2, n, columns)} for n in (1, 2, 3, 9, 101)]
    feeds[1]["x"][0, 0], feeds[1]["x"][1, 0], feeds[1]["x"][1, 1] = -1, 1, 0

    assert [each.writer for each in written(parsed).values()] == ["few_bits"]
    assert_right(source, parsed, feeds, hardware)


def test_a_nan_in_a_row_of_the_input_spoils_that_row_alone():
    parsed = onnx_models.parse(few_bits(4, 32, 64, 16, False), dims={"t": [3]})
    x = normal(2, 3, 64)
    x[1, 1, 40] = np.nan

    run = onnx_models.runner_for(onnx_models.build(parsed, kernels=written(parsed)))

    spoilt = np.isnan(run(x, normal(2, 3, 16))[0])
    np.testing.assert_array_equal(
        spoilt, np.broadcast_to(np.isnan(x).any(-1)[..., None], (2, 3, 16))
    )


@on_x86
def test_a_cpu_with_vnni_gets_its_instruction(tmp_path):
    parsed = onnx_models.parse(few_bits(4, 32, 64, 32, False), dims={"t": [9]})
    (request,), target = written(parsed).values(), HARDWARE.target | {"mcpu": "znver4", "mattr": []}
    hardware = WIDE.model_copy(update={"target": target, "features": (BYTE_DOT,)})

    (path := tmp_path / "kernel.o").write_bytes(
        compile_ranged(replace(request, hardware=hardware)).code
    )

    assert "avx512_vnni" in {each.name for each in needed_features([path], target)}


def residual_layer(depth, channels, pads):
    return model(
        f"(float[n,{depth},h,w] x) => (float[n,{channels},oh,ow] y)",
        f"c = Conv <pads = {pads}> (x, w0, b) s = Sigmoid (c) m = Mul (c, s) y = Add (m, c)",
        w0=(channels, depth, 3, 3),
        b=(channels,),
    )


@pytest.mark.parametrize(
    ("layer", "hardware"),
    [
        ((16, 24, [1, 1, 1, 1]), HARDWARE),
        ((19, 37, [0, 2, 1, 0]), HARDWARE),
        ((20, 80, [1] * 4), WIDE),
    ],
)
def test_winograd_is_right_for_images_of_any_size(layer, hardware):
    source, sides = residual_layer(*layer), {"min": 2, "max": 90}
    parsed = onnx_models.parse(source, dims={"n": {"min": 1, "max": 3}, "h": sides, "w": sides})
    shapes = ((1, 2, 2), (3, 5, 9), (1, 32, 32), (2, 45, 70))

    assert [each.writer for each in written(parsed).values()] == ["winograd"]
    feeds = ({"x": normal(n, layer[0], h, w)} for n, h, w in shapes)
    assert_right(source, parsed, feeds, hardware, error=2e-5)


def test_a_written_convolution_gives_way_only_if_it_is_avoided():
    plan = onnx_models.parse(onnx_models.two_convolutions(size=30)).model.plan
    others = {one.kernel: 1e-9 for site in plan.sites for one in site.implementations[:1]}

    assert len(plan.written) == 2
    assert {*plan.written} <= choose(plan, others).calls.keys()
    assert others.keys() <= choose(plan, {}, plan.written).calls.keys()


def convolution_of_bytes(weights):
    depth, channels = weights.shape[1], len(weights)
    signature = f"(uint8[1,{depth},13,18] x) => (int32[1,{channels},13,18] y)"
    return model(signature, "y = ConvInteger <pads = [1, 1, 1, 1]> (x, w)", w=weights)


@pytest.mark.parametrize(("depth", "hardware"), [(20, HARDWARE), (112, HARDWARE), (20, NARROW)])
def test_winograd_is_exact_for_the_largest_bytes(depth, hardware):
    rng = np.random.default_rng(0)
    weights = rng.choice(numbers(-128, 127, dtype="int8"), (21, depth, 3, 3))
    weights[0], weights[1] = -128, 127
    parsed = onnx_models.parse(convolution_of_bytes(weights), features=())
    choices = choose(parsed.model.plan, {}).implementations
    session = Session(onnx_models.build(parsed, choices, written(parsed, hardware)))

    assert [each.writer for each in written(parsed).values()] == ["winograd"]
    for values in ([255], [0, 255], range(256)):
        x = rng.choice(np.array(values, "uint8"), (1, depth, 13, 18))
        padded = np.pad(x[0].astype("int64"), [(0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        exact = np.einsum("chwij,ocij->ohw", windows, weights)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0][0], exact)


def test_bytes_whose_sums_could_need_the_lost_bits_get_no_winograd():
    weights = np.full((16, 116, 3, 3), -128, "int8")

    assert not written(onnx_models.parse(convolution_of_bytes(weights), features=()))


@pytest.mark.parametrize("hardware", [HARDWARE, NARROW], ids=["own", "narrow"])
def test_rows_are_joined_from_parts_of_any_width(hardware):
    source = model(
        "(float[n,37] a, float[n,1] b, float[n,70] c) => (float[n,145] y)",
        "r = Relu (a) j = Concat <axis = -1> (r, b, c, a) y = Mul (j, w)",
        w=(145,),
    )
    parsed = onnx_models.parse(source, dims={"n": {"min": 1, "max": 300}})

    assert [each.writer for each in written(parsed).values()] == ["joined_rows"]
    feeds = ({"a": normal(n, 37), "b": normal(n, 1), "c": normal(n, 70)} for n in (1, 9, 300))
    assert_right(source, parsed, feeds, hardware)


def test_the_channels_of_images_are_joined_by_a_written_kernel():
    source = model(
        "(float[1,8,7,9] x) => (float[1,8,7,9] y)",
        "a = Conv (x, w0) b = Conv (x, w1) j = Concat <axis = 1> (a, b) y = Conv (j, w2)",
        w0=(24, 8, 1, 1),
        w1=(13, 8, 1, 1),
        w2=(8, 37, 1, 1),
    )
    parsed = onnx_models.parse(source)

    assert [each.writer for each in written(parsed).values()] == ["joined_rows"]
    assert_right(source, parsed, [{"x": normal(1, 8, 7, 9)}])
