"""A lowered model computes what onnxruntime does, whichever implementations it is given."""

import itertools

import numpy as np
import onnx
import pytest
import tvm
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule

from tests.support import kernels, onnx_models
from tests.support.onnx_models import model
from tunefleet.compiler import bindings, traces
from tunefleet.compiler.export import write_database
from tunefleet.core import model_choice
from tunefleet.models import stock_forms
from tunefleet.protocol import steps
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace

pytestmark = pytest.mark.slow


def number(value, dtype="float32"):
    return np.array(value, dtype)


RESIDUAL = model(
    "(float[2,16,7,5] x) => (float[2,10] y)",
    """
    a = Conv <pads = [1, 1, 1, 1]> (x, w0)
    n = BatchNormalization (a, gamma, beta, mean, var)
    r = Relu (n)
    b = Conv (r, w1, b1)
    s = Sum (b, x)
    t = Relu (s)
    g = GlobalAveragePool (t)
    f = Flatten (g)
    y = Gemm <transB = 1> (f, w2, b2)
    """,
    **{"w0": (24, 16, 3, 3), "w1": (16, 24, 1, 1), "b1": (16,), "w2": (10, 16), "b2": (10,)},
    **dict.fromkeys(("gamma", "beta", "mean", "var"), (24,)),
)
ATTENTION = model(
    "(int64[1,12] ids, int64[1,12] mask) => (float[1,12,32] y)",
    """
    e = Gather (table, ids)
    h = LayerNormalization (e, gamma, beta)
    p = MatMul (h, wq)
    pb = Add (bias, p)
    heads = Reshape (pb, split)
    q = Transpose <perm = [0, 2, 1, 3]> (heads)
    k = Transpose <perm = [0, 2, 3, 1]> (heads)
    m = Cast <to = 1> (mask)
    raw = MatMul (q, k)
    scaled = Div (raw, root)
    masked = Add (scaled, m)
    a = Softmax (masked)
    c = MatMul (a, q)
    t = Transpose <perm = [0, 2, 1, 3]> (c)
    j = Reshape (t, join)
    o = MatMul (j, wo)
    d = Div (o, root)
    f = Erf (d)
    g = Mul (o, f)
    mean = ReduceMean <axes = [-1]> (g)
    centred = Sub (g, mean)
    square = Pow (centred, two)
    variance = ReduceMean <axes = [-1]> (square)
    spread = Sqrt (variance)
    y = Div (centred, spread)
    """,
    **{"table": (7, 32), "wq": (32, 32), "wo": (32, 32), "root": number(4), "two": number(2)},
    **dict.fromkeys(("gamma", "beta", "bias"), (32,)),
    split=np.array([1, 12, 2, 16]),
    join=np.array([1, 12, 32]),
)
MODELS = {
    "residual": RESIDUAL,
    "attention": ATTENTION,
    "mobile": model(
        "(float[1,3,13,11] x) => (float[1,16,4,3] y)",
        """
        a = Conv <strides = [2, 2], pads = [0, 1, 1, 0]> (x, w0)
        c = Clip (a, low, high)
        d = Conv <group = 8, pads = [2, 2, 2, 2], dilations = [2, 2]> (c, w1)
        s = HardSwish (d)
        g = GlobalAveragePool (s)
        e = Conv (g, w2)
        gate = Sigmoid (e)
        m = Mul (s, gate)
        y = Conv <strides = [2, 2], pads = [1, 0, 1, 0]> (m, w3)
        """,
        **{"w0": (8, 3, 3, 3), "w1": (16, 1, 3, 3), "w2": (16, 16, 1, 1), "w3": (16, 16, 1, 1)},
        low=number(0),
        high=number(0.5),
    ),
    "grouped": model(
        "(float[1,12,10,10] x) => (float[1,30,5,5] y, float[1,18,2,2] z)",
        """
        a = Conv <group = 3> (x, w)
        parts = Reshape (a, split)
        swapped = Transpose <perm = [0, 2, 1, 3, 4]> (parts)
        s = Reshape (swapped, join)
        p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (s)
        q = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
        c = Concat <axis = 1> (p, q)
        n = BatchNormalization (c, gamma, beta, mean, var)
        y = LeakyRelu <alpha = 0.2> (n)
        z = AveragePool <kernel_shape = [5, 5], strides = [5, 5], pads = [1, 1, 1, 1],
                         count_include_pad = 1> (s)
        """,
        w=(18, 4, 1, 1),
        split=np.array([1, 3, 6, 10, 10]),
        join=np.array([1, 18, 10, 10]),
        **dict.fromkeys(("gamma", "beta", "mean", "var"), (30,)),
    ),
    "sliced and searched": model(
        "(float[1,8,4,4] x) => (float[1,4,8,8] y, int64[4,N] where)",
        """
        a = Conv (x, w)
        left, right = Split <axis = 1> (a)
        mirrored = Slice (right, last, first, columns, last)
        s = Sub (left, mirrored)
        large = Resize <mode = "nearest"> (s, , scales)
        y = Elu (large)
        positive = Relu (left)
        where = NonZero (positive)
        """,
        w=(8, 8, 1, 1),
        scales=number([1, 1, 2, 2]),
        **{"last": np.array([-1]), "first": np.array([-99]), "columns": np.array([3])},
    ),
    "branching": model(
        "(float[1,8,4,4] x, bool flag) => (float[1,8,4,4] y)",
        """
        a = Conv (x, w)
        chosen = If (flag) <
            then_branch = yes () => (float[1,8,4,4] t) { t = Tanh (a) },
            else_branch = no () => (float[1,8,4,4] e) { e = Neg (a) }>
        y = Mul (chosen, a)
        """,
        w=(8, 8, 1, 1),
    ),
    "half": model(
        "(float16[1,8,6,6] x) => (float16[1,8,6,6] y)",
        "a = Conv <pads = [1, 1, 1, 1]> (x, w) y = Softmax <axis = 1> (a)",
        w=np.random.default_rng(0).normal(0, 0.2, (8, 8, 3, 3)).astype("float16"),
    ),
}


def names_of(parsed):
    return {function.name: function.calls for function in parsed.functions}


@pytest.mark.parametrize("name", MODELS)
def test_every_implementation_gives_onnxruntimes_result(name):
    parsed = onnx_models.parse(MODELS[name])
    counts = [len(site.implementations) for site in parsed.model.plan.sites]

    for turn in range(max(counts)):
        built = onnx_models.build(parsed, [turn % n for n in counts], for_stock=turn == 0)
        onnx_models.assert_matches_onnxruntime(built, MODELS[name], onnx_models.inputs_of(parsed))
        reply = onnx_models.checked(parsed, built)
        assert (reply.mismatch, reply.notes) == (None, ())


def test_the_first_guesses_make_a_right_model_with_packed_weights():
    parsed = onnx_models.parse(ATTENTION)
    choices = model_choice.choose(parsed.model.plan, {}).implementations

    schedules = {function.name: onnx_models.first_guess(function) for function in parsed.functions}
    library = onnx_models.build(parsed, choices, schedules, for_stock=True)

    onnx_models.assert_matches_onnxruntime(library, ATTENTION, onnx_models.inputs_of(parsed))


def test_norms_and_epilogues_are_fused():
    residual, attention = onnx_models.parse(RESIDUAL), onnx_models.parse(ATTENTION)

    assert [site.implementations[0].kernel for site in residual.model.plan.sites] == [
        "conv3x3_direct_add_relu_2x24x7x5",
        "conv1x1_im2col_add_relu_2x16x7x5",
        "mean_2x16x1x1",
        "matmul_add_2x10",
    ]
    assert {"take_layer_norm_1x12x32", "matmul_divide_erf_multiply_1x12x32"} < {
        *names_of(attention)
    }
    assert "mean_subtract_power_sqrt_1x12x32" in names_of(attention)
    # The epilogue must run inside the matmul's tiles, which flattening the pixels could prevent.
    (pointwise,) = (f for f in residual.functions if f.name.startswith("conv1x1_im2col"))
    space = DeviceSpace(kernels.module_of(pointwise), kernels.HARDWARE)
    assert len(space.candidate(Chooser.repeating({"sketch": 0})).plans) == 1


def test_equal_kernels_are_one_task_weighted_by_use():
    source = model(
        "(float[4,8] x) => (float[4,8] y)",
        "a = MatMul (x, w0) b = MatMul (a, w1) y = MatMul (b, w2)",
        **dict.fromkeys(("w0", "w1", "w2"), (8, 8)),
    )

    assert names_of(onnx_models.parse(source)) == {"matmul_4x8": 3}


def test_a_kernel_of_varying_shape_is_tuned_at_the_size_that_the_sample_gives_it():
    source = model(
        "(float[1600] x) => (float[1,N] y)",
        "r = Relu (x) at = NonZero (r) y = Cast <to = 1> (at)",
    )

    parsed = onnx_models.parse(source)

    found = (onnx_models.inputs_of(parsed)["x"] > 0).sum()
    assert (parsed.model.warnings, f"cast_1x{found}" in names_of(parsed)) == ([], True)
    library = onnx_models.build(parsed, kernels=onnx_models.first_guesses(parsed), for_stock=True)
    onnx_models.assert_matches_onnxruntime(library, source, onnx_models.inputs_of(parsed))


def test_generated_token_ids_stay_in_their_table():
    inputs = onnx_models.inputs_of(onnx_models.parse(ATTENTION))

    assert (inputs["ids"].min() >= 0, 2 < inputs["ids"].max() < 7) == (True, True)
    assert set(inputs["mask"].flat) == {0, 1}


def applied_by_stock(module, records, folder):
    folder.mkdir()
    for name, content in write_database(records).items():
        (folder / name).write_bytes(content)
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    with tvm.target.Target(kernels.HARDWARE.target), database, tvm.transform.PassContext(3):
        return tvm.relax.transform.MetaScheduleApplyDatabase()(module)


def records_of(request):
    return steps.Records(request.module_json, request.target, [(request.trace, 1e-3)])


@pytest.mark.parametrize("algorithms", [("winograd", "im2col"), ("direct", "winograd")])
def test_chained_operators_each_get_their_own_record_in_any_order(algorithms, tmp_path):
    source = onnx_models.two_convolutions()
    parsed = onnx_models.parse(source)
    functions, plan = {f.name: f for f in parsed.functions}, parsed.model.plan
    forced = [
        next(one.kernel for one in site.implementations if algorithm in one.kernel)
        for site, algorithm in zip(plan.sites, algorithms, strict=True)
    ]
    choice = model_choice.choose(
        plan, {name: 1 if name in forced else 9 if "to_" in name else 99 for name in functions}
    )
    schedules = {name: onnx_models.first_guess(functions[name]) for name in forced}
    lowered = stock_forms.write_lowered(onnx_models.choice_of(parsed, choice.implementations))

    for turn, order in enumerate(itertools.permutations(forced)):
        stored = {name: schedules[name] for name in order}
        library = onnx_models.build(parsed, choice.implementations, stored)
        onnx_models.assert_matches_onnxruntime(library, source, onnx_models.inputs_of(parsed))
        module = tvm.ir.load_json(lowered.read_text())
        records = [records_of(request) for request in stored.values()]
        applied = applied_by_stock(module, records, tmp_path / str(turn))
        assert [name for name in bindings.kernel_calls(module) if "conv" in name] == forced
        for name in forced:
            own = traces.replay(kernels.module_of(functions[name]), schedules[name].trace)
            tvm.ir.assert_structural_equal(applied[name].body, own.mod["main"].body, True)


def test_a_module_that_the_user_lowered_is_tuned_as_submitted(tmp_path):
    source = model(
        "(float[8,16] x) => (float[8,16] y)",
        "a = MatMul (x, w0) r = Relu (a) b = MatMul (r, w1) s = Relu (b) y = Softmax (s)",
        w0=(16, 16),
        w1=(16, 16),
    )
    module = tvm.relax.get_pipeline("zero")(from_onnx(onnx.shape_inference.infer_shapes(source)))

    functions = kernels.parse(ir_json=tvm.ir.save_json(module))
    records = [records_of(onnx_models.first_guess(function)) for function in functions]
    applied = applied_by_stock(module, records, tmp_path / "database")

    assert {f.name: f.calls for f in functions} == {"fused_matmul_relu": 2, "softmax": 1}
    assert all(applied[function.name].attrs["tirx.is_scheduled"] for function in functions)


def test_an_activation_and_a_residual_join_their_matmul_across_a_reshape():
    source = onnx_models.model(
        "(float[2,5,16] x) => (float[2,5,16] y)",
        """
        flat = Reshape (x, rows) p = Gemm (flat, w, b) h = Reshape (p, back)
        s = Sigmoid (h) m = Mul (h, s) g = Mul (m, gain) y = Add (x, g)
        """,
        rows=np.array([10, 16]),
        back=np.array([2, 5, 16]),
        w=(16, 16),
        b=(16,),
        gain=(1, 1, 16),
    )
    parsed = onnx_models.parse(source)
    folder = onnx_models.build(parsed)

    assert len(parsed.model.plan.sites) == 1
    assert onnx_models.checked(parsed, folder).mismatch is None
    onnx_models.assert_matches_onnxruntime(folder, source, onnx_models.inputs_of(parsed))


def branching():
    """Each side has a tensor of its own between two kernels."""
    return onnx_models.model(
        "(bool flag, float[4,8] x) => (float[2,16] y)",
        """y = If (flag) <
            then_branch = one () => (float[2,16] a) {
                s = Softmax (x)
                t = MatMul (s, w)
                a = Reshape (t, shape)
            },
            else_branch = other () => (float[2,16] b) {
                u = LogSoftmax (x)
                v = MatMul (u, w)
                b = Reshape (v, shape)
            }
        >""",
        w=(8, 8),
        shape=np.array([2, 16]),
    )


@pytest.mark.parametrize("flag", [True, False])
def test_either_side_of_a_branch_runs_in_stock_tvm(flag):
    source, x = branching(), np.linspace(-1, 1, 32, dtype="float32").reshape(4, 8)
    folder = onnx_models.build(onnx_models.parse(source), for_stock=True)

    (ours,) = onnx_models.in_stock_tvm(folder)(np.array(flag), x)

    (expected,) = onnx_models.unoptimised(source).run(None, {"flag": np.array(flag), "x": x})
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


def test_a_library_with_an_empty_constant_loads_in_stock_tvm():
    source = onnx_models.model(
        "(float[4] x) => (float[4] y, int64[1,0,32] z)",
        "y = Relu (x)\nz = Identity (w)",
        w=np.zeros((1, 0, 32), "int64"),
    )
    folder = onnx_models.build(onnx_models.parse(source), for_stock=True)

    y, z = onnx_models.in_stock_tvm(folder)(np.array([-1, 0, 1, 2], "float32"))

    assert (y.tolist(), z.shape, z.dtype) == ([0, 0, 1, 2], (1, 0, 32), "int64")
