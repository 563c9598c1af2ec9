"""Sums whose terms are mostly zeros, and functions that are not plain nests of loops."""

import random

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

from tests.support import kernels
from tests.support.kernels import HARDWARE, script
from tunefleet.compiler import traces
from tunefleet.search.analysis.work import work_of
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.outer_loops import OuterLoopSpace
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose

pytestmark = pytest.mark.slow

TWO_CORES = HARDWARE.model_copy(update={"cores": 2})


def transposed(stride, taps, side):
    x, w = (
        te.placeholder((1, 5, side, side), name="X"),
        te.placeholder((5, 16, taps, taps), name="W"),
    )
    return [x, w, topi.nn.conv2d_transpose_nchw(x, w, (stride, stride), 1, "float32", (0, 0))]


def transposed_with_tests():
    x, w = te.placeholder((20, 6), name="X"), te.placeholder((4, 6, 16), name="W")
    tap, c = te.reduce_axis((0, 4), "tap"), te.reduce_axis((0, 6), "c")

    def term(i, o):
        at = i + 1 - tap
        is_there = tirx.all(at >= 0, at < 40, at % 2 == 0)
        return te.sum(tirx.if_then_else(is_there, x[at // 2, c], 0.0) * w[tap, c, o], [tap, c])

    return [x, w, te.compute((40, 16), term, "Y")]


def dilated_weights():
    x, w = te.placeholder((1, 14, 14, 4), name="X"), te.placeholder((3, 3, 4, 16), name="W")
    return [x, w, topi.nn.conv2d_nhwc(x, topi.nn.dilate(w, (2, 2, 1, 1)), 1, 0, 1)]


def parsed(tensors):
    return kernels.parse(ir_json=tvm.ir.save_json(te.create_prim_func(tensors)))[0]


def arrays_for(function):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 1, a.shape).astype(a.dtype) for a in function.signature.arguments]


def result_of(module, arrays):
    return kernels.run(tvm.tirx.build(module, HARDWARE.target), *arrays)


@pytest.mark.parametrize(
    ("tensors", "sparsity"),
    [
        (lambda: transposed(2, 4, 6), 4),
        (lambda: transposed(3, 3, 8), 9),
        (transposed_with_tests, 2),
        (dilated_weights, 4),
    ],
    ids=["stride 2", "stride 3 and a ragged edge", "tests in the sum", "dilated weights"],
)
def test_inserted_zeros_are_skipped_and_the_result_stays(tensors, sparsity):
    function, rng = parsed(tensors()), random.Random(0)
    module, arrays = kernels.module_of(function), arrays_for(function)
    space, expected = DeviceSpace(module, TWO_CORES), result_of(module, arrays)
    (best,) = propose(SearchRequest(function.module_json, TWO_CORES, 1, 0))
    others = (space.schedule(space.candidate(Chooser(rng))).trace for _ in range(3))

    for trace in (best.trace, *map(traces.encode, others)):
        ours = result_of(traces.scheduled(module, trace), arrays)
        np.testing.assert_allclose(ours, expected, rtol=1e-5)
    in_stock = traces.replay(module, best.trace).mod
    np.testing.assert_allclose(result_of(in_stock, arrays), expected, rtol=1e-5)
    sums = next(block for block in space._blocks if block.reduced)
    assert work_of(module).products == {"float32": sums.size // sparsity}


def test_a_skipped_zero_is_never_multiplied():
    function = parsed(transposed(2, 4, 6))
    module, (x, w, y) = kernels.module_of(function), arrays_for(function)
    # With wider vectors the best guess runs along a row, and so keeps that row's zeros.
    narrow = TWO_CORES.model_copy(update={"vector_bits": 256, "vector_registers": 16})
    (best,) = propose(SearchRequest(function.module_json, narrow, 1, 0))
    w[:, :, 0, 0] = np.nan

    spoilt = np.isnan(result_of(traces.scheduled(module, best.trace), [x, w, y]))

    assert spoilt.mean() == 1 / 4


def over_rows(statement, kinds="SS"):
    body = f"""
        for a, b in T.grid(8, 40):
            with T.sblock("step"):
                i, j = T.axis.remap("{kinds}", [a, b])
                {statement}
    """
    return script('X: T.Buffer((8, 40), "float32"), Y: T.Buffer((8, 40), "float32")', body)


def with_scratch(inside):
    declared = 'total = T.sblock_alloc_buffer((1,), "float32")'
    body = f"""
        {"" if inside else declared}
        for a in range(8):
            with T.sblock("row"):
                i = T.axis.spatial(8, a)
                {declared if inside else ""}
                total[0] = T.float32(0)
                for j in range(40):
                    total[0] += X[i, j]
                    Y[i, j] = total[0]
    """
    return script('X: T.Buffer((8, 40), "float32"), Y: T.Buffer((8, 40), "float32")', body)


ALONG_ROWS = over_rows("Y[i, j] = X[i, j] + T.if_then_else(j > 0, Y[i, j - 1], T.float32(0))")
ALONG_COLUMNS = over_rows("Y[i, j] = X[i, j] + T.if_then_else(i > 0, Y[i - 1, j], T.float32(0))")
DIAGONAL = over_rows("Y[i, j] = X[i, j] + T.if_then_else(i * j > 0, Y[i - 1, j - 1], T.float32(0))")


@pytest.mark.parametrize(
    ("source", "shared", "axis"),
    [(ALONG_ROWS, 8, 1), (ALONG_COLUMNS, 40, 0), (with_scratch(inside=True), 8, 1)],
    ids=["along rows", "along columns", "private scratch"],
)
def test_a_scan_shares_out_the_loop_that_it_does_not_run_along(source, shared, axis):
    (function,) = kernels.parse(tvmscript=source)
    arrays = arrays_for(function)

    (best,) = propose(SearchRequest(function.module_json, TWO_CORES, 1, 0))

    module = traces.scheduled(kernels.module_of(function), best.trace)
    assert best.point.space == OuterLoopSpace.name
    assert f"T.parallel({shared})" in module.script()
    assert "does not cover it, as its block '" in best.stands_in_for
    np.testing.assert_allclose(result_of(module, arrays), arrays[0].cumsum(axis), rtol=1e-5)


@pytest.mark.parametrize(
    "source",
    [
        DIAGONAL,
        with_scratch(inside=False),
        ALONG_ROWS.replace("X[i, j]", 'T.call_extern("float32", "next_number")'),
    ],
    ids=["diagonal", "shared scratch", "a call with effects"],
)
def test_no_loop_is_shared_out_whose_turns_may_depend_on_each_other(source):
    (function,) = kernels.parse(tvmscript=source)

    proposals = propose(SearchRequest(function.module_json, TWO_CORES, 2, 0))

    assert OuterLoopSpace.name not in {proposal.point.space for proposal in proposals}
