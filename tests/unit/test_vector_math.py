"""The exponentials that traces carry must be as good as the C library's, and replace its calls."""

import json
import math

import numpy as np
import pytest
import tvm
from tvm import te

from tests.support import kernels
from tunefleet.compiler import traces
from tunefleet.compiler.patches import vector_math

pytestmark = pytest.mark.slow

SIZE = 48_000
EXACT = {
    "exp": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "tanh": np.tanh,
}


def build(name, lanes, dtype="float32", target=kernels.HARDWARE.target):
    """Through JSON, as a build worker or a user's stock TVM would."""
    x = te.placeholder((SIZE,), dtype, "X")
    y = te.compute((SIZE,), lambda i: getattr(te, name)(x[i]), name="Y")
    module = tvm.IRModule({"main": te.create_prim_func([x, y])})
    schedule = tvm.s_tir.Schedule(module)
    if lanes > 1:
        (loop,) = schedule.get_loops(schedule.get_sblock("Y"))
        schedule.vectorize(schedule.split(loop, [None, lanes])[1])
    vector_math.import_definitions(schedule)
    compile("\n".join(schedule.trace.as_python()), "trace", "exec")
    trace = json.loads(json.dumps(traces.encode(schedule.trace)))
    return tvm.tirx.build(traces.replay(module, trace).mod, target)


def apply(kernel, values):
    padded = np.resize(values, SIZE)
    return kernels.run(kernel, padded, np.zeros_like(padded))[: len(values)]


@pytest.mark.parametrize("lanes", [1, 6, 32])
@pytest.mark.parametrize("name", EXACT)
def test_results_are_within_a_few_roundings(name, lanes):
    sizes = np.geomspace(1e-6, 86, SIZE // 2, dtype="float32")
    values = np.concatenate([sizes, -sizes])
    kernel = build(name, lanes)

    # TVM's own formula for tanh cancels near zero, with any exponential.
    slack = 1e-7 if name == "tanh" else 0
    exact = EXACT[name](values.astype("float64"))
    np.testing.assert_allclose(apply(kernel, values), exact, rtol=3e-7, atol=slack)
    assembly = kernel.inspect_source("asm")
    assert "expf" not in assembly
    assert "erff" not in assembly


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh"])
def test_extreme_inputs_keep_their_meaning(name, dtype):
    values = np.array([0, np.nan, np.inf, -np.inf, 6e4, -6e4, 88.7, 88.75, -105], dtype)

    with np.errstate(over="ignore"):
        exact = EXACT[name](values.astype("float64")).astype(dtype)

    np.testing.assert_allclose(apply(build(name, 16, dtype), values), exact, rtol=3e-7)


def test_erf_keeps_its_extremes_too():
    values = np.array([0, np.nan, np.inf, -np.inf, 1e30, -5], "float32")

    np.testing.assert_array_equal(apply(build("erf", 16), values), [0, np.nan, 1, -1, 1, -1])


@pytest.mark.parametrize(
    ("triple", "cpu"), [("x86_64-linux-gnu", "haswell"), ("aarch64-linux-gnu", "cortex-a76")]
)
def test_other_processors_need_no_library_call_either(triple, cpu):
    kernel = build("exp", 8, target={"kind": "llvm", "mtriple": triple, "mcpu": cpu})

    assert "expf" not in kernel.inspect_source("asm")


def test_double_precision_keeps_the_library():
    assert "exp" in build("exp", 4, "float64").inspect_source("asm")


@pytest.mark.parametrize("lanes", [1, 6, 32])
def test_gelus_erf_is_right_beside_one_and_has_tails_of_exactly_0_and_2(lanes):
    values = np.append(np.linspace(-6, 6, SIZE - 3), [np.nan, np.inf, -np.inf]).astype("float32")
    x = te.placeholder((SIZE,), "float32", "X")
    y = te.compute((SIZE,), lambda i: te.erf(x[i]) + 1.0, name="Y")
    schedule = tvm.s_tir.Schedule(module := tvm.IRModule({"main": te.create_prim_func([x, y])}))
    (loop,) = schedule.get_loops(schedule.get_sblock("Y"))
    schedule.vectorize(schedule.split(loop, [None, lanes])[1])
    vector_math.import_definitions(schedule)
    scheduled = traces.scheduled(module, traces.encode(schedule.trace))

    ours = apply(tvm.tirx.build(scheduled, kernels.HARDWARE.target), values)

    assert "T.erf" not in scheduled.script()
    np.testing.assert_allclose(ours, 1 + EXACT["erf"](values.astype("float64")), rtol=0, atol=1e-6)
    assert set(ours[np.abs(values) > 4]) == {0, 2}
