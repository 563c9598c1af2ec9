"""One library is right at every size in its ranges, through branches and loops, and with caches."""

import io
import itertools

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.onnx_models import model
from tests.unit.test_lowering import ATTENTION
from tunefleet_runtime import InvalidArgument, Session

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype("float32")


def span(least, greatest):
    return {"min": least, "max": greatest}


def session_for(source, choices=None, **workload):
    """With the search's first guesses, once it has passed the job's check."""
    parsed = onnx_models.parse(source, **workload)
    counts = [len(site.implementations) for site in parsed.model.plan.sites]
    chosen = [(choices or 0) % count for count in counts]
    folder = onnx_models.build(parsed, chosen, onnx_models.first_guesses(parsed), for_stock=True)
    reply = onnx_models.checked(parsed, folder)
    assert (reply.mismatch, reply.notes) == (None, ())
    return Session(folder)


def assert_right(session, source, feeds):
    reference = onnx_models.unoptimised(source)
    for feed in feeds:
        for ours, theirs in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


def encoder():
    source = type(ATTENTION).FromString(ATTENTION.SerializeToString())
    for port in (*source.graph.input, *source.graph.output):
        port.type.tensor_type.shape.dim[1].dim_param = "tokens"
    for tensor in source.graph.initializer:
        if tensor.name in ("split", "join"):
            sizes = np.frombuffer(tensor.raw_data, "int64").copy()
            sizes[1] = -1
            tensor.raw_data = sizes.tobytes()
    return source


@pytest.fixture(scope="module")
def text():
    return session_for(encoder(), dims={"tokens": span(1, 40)})


def tokens(count, mask_count=None):
    return {
        "ids": RNG.integers(0, 7, (1, count)),
        "mask": RNG.integers(0, 2, (1, mask_count or count)),
    }


def test_a_text_model_is_right_at_every_length(text):
    assert_right(text, encoder(), map(tokens, RNG.permutation(range(1, 41))))
    assert [port.shape for port in text.get_inputs()] == [[1, None]] * 2


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (tokens(41), "'ids' has the size 41 on axis 1, but the model was tuned for tokens = 1..40"),
        (tokens(0), "'ids' has the size 0 on axis 1"),
        (tokens(5, 6), "'mask' has the size 6 on axis 1, but axis 1 of 'ids' has the size 5"),
        ({**tokens(3), "ids": np.ones((2, 3), "int64")}, r"\[2, 3\], but .* tuned for \[1, \?\]"),
    ],
)
def test_a_size_outside_its_range_is_named(text, feed, message):
    with pytest.raises(InvalidArgument, match=message):
        text.run(None, feed)


@pytest.mark.parametrize("choices", range(3))
def test_every_convolution_is_right_on_images_of_any_size(choices):
    source = model(
        "(float[N,16,H,W] x) => (float[N,8,P,Q] y)",
        """
        a = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
        r = Relu (a)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
        d = Conv <group = 16, pads = [1, 1, 1, 1]> (p, w1)
        large = Resize <mode = "nearest"> (d, , scales)
        y = Conv (large, w2)
        """,
        **{"w0": (16, 16, 3, 3), "b0": (16,), "w1": (16, 1, 3, 3), "w2": (8, 16, 1, 1)},
        scales=np.array([1, 1, 2, 2], "float32"),
    )

    session = session_for(source, choices, shapes={"x": [span(1, 2), 16, span(2, 24), span(2, 30)]})

    shapes = itertools.product((1, 2), (2, 3, 13, 24), (2, 7, 17, 30))
    assert_right(session, source, ({"x": floats(n, 16, h, w)} for n, h, w in shapes))


def test_a_loop_carries_values_that_grow_and_stacks_others():
    source = model(
        "(float[N,8] x, int64 turns) => (float[N,8] last, float[M,8] all, float[T,N,8] each)",
        """
        last, all, each = Loop (turns, , x, x) <body = turn (int64 i, bool go, float[N,8] h,
            float[M,8] seen) => (bool again, float[N,8] next, float[K,8] more, float[N,8] shown) {
            product = MatMul (h, w)
            next = Tanh (product)
            more = Concat <axis = 0> (seen, next)
            shown = Neg (h)
            again = Less (i, limit)
        }>
        """,
        w=(8, 8),
        limit=np.array(4),
    )

    session = session_for(source, dims={"N": span(1, 5)}, input_ranges={"turns": (2, 4)})

    cases = itertools.product((1, 5, 2), (3, 1, 9))
    assert_right(session, source, ({"x": floats(n, 8), "turns": np.array(t)} for n, t in cases))


def test_layers_follow_a_shape_that_the_data_decides_inside_a_branch():
    source = model(
        "(float[12,8] x, bool flag) => (float[N,8] y)",
        """
        chosen = If (flag) <
            then_branch = yes () => (float[N,8] t) {
                sums = ReduceSum <keepdims = 0> (x, last)
                positive = Greater (sums, zero)
                t = Compress <axis = 0> (x, positive)
            },
            else_branch = no () => (float[12,8] e) { e = Neg (x) }>
        product = MatMul (chosen, w)
        y = Softmax (product)
        """,
        w=(8, 8),
        last=np.array([1]),
        zero=np.array(0, "float32"),
    )

    inputs = [floats(12, 8), np.abs(floats(12, 8)), -np.abs(floats(12, 8))]
    feeds = ({"x": x, "flag": np.array(flag)} for x in inputs for flag in (True, False))
    assert_right(session_for(source), source, feeds)


@pytest.mark.parametrize("dtype", [1, 11], ids=["float32", "float64"])
def test_seeded_random_numbers_are_onnxruntimes_run_after_run(dtype):
    source = model(
        "(float[3,5] x) => (float[3,5] y)",
        f"""
        n = RandomNormalLike <seed = 7.0, scale = 2.0, dtype = {dtype}> (x)
        u = RandomUniform <seed = 3.0, shape = [5], low = 1.0, high = 4.0, dtype = {dtype}> ()
        noise = Mul (n, u)
        narrow = Cast <to = 1> (noise)
        y = Add (x, narrow)
        """,
    )

    assert_right(session_for(source), source, [{"x": floats(3, 5)}] * 3)


def test_bernoulli_draws_ones_as_often_as_it_is_told():
    session = session_for(model("(float[3,4000] p) => (float[3,4000] y)", "y = Bernoulli (p)"))

    (drawn,) = session.run(None, {"p": np.repeat(np.float32([[0], [0.2], [1]]), 4000, 1)})

    np.testing.assert_allclose(drawn.mean(1), [0, 0.2, 1], atol=0.02)


def test_a_kernel_is_tuned_though_nothing_bounds_its_size():
    source = model(
        "(float[4,8] x, int64[2] counts) => (float[N,8] y)",
        """
        many = Tile (x, counts)
        thrice = Concat <axis = 0> (many, many, many)
        halved = Slice (thrice, zero, end, zero, two)
        y = MatMul (halved, w)
        """,
        **{"w": (8, 8), "zero": [0], "end": [2**62], "two": [2]},
    )
    np.savez(sample := io.BytesIO(), x=floats(4, 8), counts=np.array([30, 1]))

    functions = onnx_models.program_of(onnx_models.parse(source, sample.getvalue())).functions

    assert list(functions["matmul_180x8_ranged"].tasks) == ["matmul_180x8"]


def test_a_size_that_noise_decides_gives_the_same_tasks_every_time():
    source = model(
        "(float[4000] x) => (float[1,N] y)",
        "u = RandomUniformLike (x) low = Less (u, x) at = NonZero (low) y = Cast <to = 1> (at)",
    )

    assert len({onnx_models.parse(source).model.module_json for _ in range(3)}) == 1


DECODER = model(
    "(float[B,2,N,4] x, float[B,2,P,4] past) => (float[B,2,N,4] y, float[B,2,T,4] present)",
    """
    new = MatMul (x, w)
    present = Concat <axis = 2> (past, new)
    keys = Transpose <perm = [0, 1, 3, 2]> (present)
    scores = MatMul (x, keys)
    shares = Softmax (scores)
    y = MatMul (shares, present)
    """,
    w=(4, 4),
)


@pytest.fixture(scope="module")
def decoder():
    return session_for(DECODER, dims={"B": span(1, 2), "N": span(1, 6), "P": span(0, 20)})


def test_a_state_gives_what_passing_the_cache_along_does(decoder):
    state, reference = decoder.new_state(), onnx_models.unoptimised(DECODER)
    past = floats(2, 2, 0, 4)

    for count, kept in ((5, 5), (1, 6), (6, 12), (2, 3), (1, 4), (6, 0), (3, 3)):
        feed = {"x": floats(2, 2, count, 4), "past": past}
        assert_right(decoder, DECODER, [feed])
        expected, present = reference.run(None, feed)
        np.testing.assert_allclose(state.run(None, {"x": feed["x"]}), [expected], atol=1e-5)
        assert state.length == present.shape[2]
        state.rewind(kept)
        past = present[:, :, :kept]

    assert [
        [port.name for port in ports] for ports in (state.get_inputs(), state.get_outputs())
    ] == [["x"], ["y"]]


def test_a_state_refuses_what_it_cannot_do_and_keeps_its_rows(decoder, text):
    state = decoder.new_state()
    for _ in range(4):
        state.run(None, {"x": floats(1, 2, 6, 4)})

    with pytest.raises(InvalidArgument, match=r"'past' has the size 24 on axis 2, but .* 0\.\.20"):
        state.run(None, {"x": floats(1, 2, 1, 4)})
    state.rewind(3)
    with pytest.raises(InvalidArgument, match="batch of another size"):
        state.run(None, {"x": floats(2, 2, 1, 4)})
    with pytest.raises(InvalidArgument, match="'past' is kept by the state"):
        state.run(None, {"x": floats(1, 2, 1, 4), "past": floats(1, 2, 3, 4)})
    with pytest.raises(InvalidArgument, match="holds 3 tokens"):
        state.rewind(4)
    with pytest.raises(InvalidArgument, match="no cache to keep"):
        text.new_state()
    assert state.length == 3


def test_a_row_that_repeats_as_often_as_a_run_says_is_not_read_past_its_end():
    source = onnx_models.model(
        "(float[2,3,16] x, int64[3] r) => (float[a,b,c] y)", "y = Tile (x, r)"
    )
    feed = {"x": np.arange(96, dtype="float32").reshape(2, 3, 16), "r": np.array([3, 3, 3])}
    np.savez(sample := io.BytesIO(), **feed)

    folder = onnx_models.build(onnx_models.parse(source, sample.getvalue()), for_stock=True)

    onnx_models.assert_matches_onnxruntime(folder, source, feed)
