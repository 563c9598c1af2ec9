"""The measure worker's child, on real kernels."""

import os

import numpy as np
import psutil
import pytest

from tests.support import kernels
from tests.support.kernels import HARDWARE, elementwise, script
from tunefleet.compiler.integer_widths import widest_inputs
from tunefleet.core.conditions import Conditions, Tolerance, default_rtol
from tunefleet.core.traces import EMPTY_TRACE
from tunefleet.protocol import steps
from tunefleet.protocol.children import ChildOptions, Fault
from tunefleet.service.children.handle import Child
from tunefleet_workers.measure import baseline
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import Setup, TrialRequest

pytestmark = pytest.mark.slow

CORES = tuple(sorted(os.sched_getaffinity(0)))


class Bench:
    """Establishes a baseline for one script, then measures others against it."""

    def __init__(self, nursery, folder, cores=CORES):
        self.builder = Child(nursery, ChildOptions(4 << 30, folder))
        self.runner = Child(nursery, ChildOptions(4 << 30, folder, "exclusive", cores))
        self.device = Device(self.runner)

    def build(self, source, step=steps.BUILD, **options):
        (function,) = kernels.parse(tvmscript=source)
        request = steps.BuildRequest(function.module_json, HARDWARE.target, EMPTY_TRACE, **options)
        return self.builder.run(step, request, 60)

    def establish(self, source, **conditions):
        (function,) = kernels.parse(tvmscript=source)
        signature, conditions = function.signature, Conditions(**conditions)
        bits = widest_inputs(steps.IntegersRequest([function.module_json], signature, conditions))
        try:
            widened = self.build(source, steps.BUILD_REFERENCE).content
        except Fault:
            widened = None
        setup = Setup(signature, conditions, None, None, integer_bits=tuple(bits))
        self.baseline = baseline.establish(self.device, setup, 0, self.build(source), widened, 30)
        return self.baseline

    def measure(self, source):
        request = TrialRequest(self.build(source), 30, Tolerance(rtol=self.baseline.rtol))
        return self.device.measure(1, request)

    def close(self):
        self.builder.close()
        self.runner.close()


@pytest.fixture
def bench(nursery, tmp_path, request):
    made = Bench(nursery, tmp_path, getattr(request, "param", CORES))
    yield made
    made.close()


@pytest.mark.parametrize("bench", [CORES[-1:], CORES], indirect=True, ids=["last", "all"])
def test_after_a_parallel_kernel_every_thread_is_inside_the_devices_cores(bench, request):
    cores = request.node.callspec.params["bench"]
    source = elementwise("C[i] = A[i] + T.float32(1)")
    bench.establish(source)

    assert bench.measure(source.replace("range(", "T.parallel(")).outcome == "ok"

    threads = psutil.Process(bench.runner.pid).threads()
    pinned = sorted(tuple(os.sched_getaffinity(thread.id)) for thread in threads)
    assert pinned == [(core,) for core in cores]


@pytest.mark.parametrize(
    ("dtype", "statement", "error"),
    [
        ("float32", "C[i] = A[i] * T.float32(2.001)", "relative error"),
        ("float32", "C[T.min(i, 4094)] = A[T.min(i, 4094)] * T.float32(2)", "1 of the 4096"),
        ("float32", "C[i] += A[i] * T.float32(2)", "unwritten or not finite"),
        ("float32", "A[i] = A[i] * T.float32(2); C[i] = A[i]", "overwrote its input A"),
        ("int32", "C[T.min(i, 4094)] = A[T.min(i, 4094)] * 2", "integers must be exact"),
    ],
)
def test_a_wrong_kernel_is_caught_and_leaves_nothing_behind(bench, dtype, statement, error):
    right = elementwise(f"C[i] = A[i] * T.{dtype}(2)", dtype=dtype)
    bench.establish(right)

    wrong = bench.measure(elementwise(statement, dtype=dtype))

    assert wrong.outcome == "wrong_result"
    assert error in wrong.error
    assert bench.measure(right).outcome == "ok"


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        (
            "uint32",
            "(A[i] >> T.uint32(i % 8 * 4)) & T.uint32(15)",
            "((A[i] & T.uint32(0x7FFFFFFF)) >> T.uint32(i % 8 * 4)) & T.uint32(15)",
        ),
        ("int32", "A[i] * 3", 'T.Cast("int32", T.Cast("int16", A[i])) * 3'),
        ("int64", "A[i] // T.int64(2)", 'T.Cast("int64", T.Cast("float64", A[i] // T.int64(2)))'),
        ("int32", "T.Select(A[i] == 5, 1, A[i])", "A[i]"),
    ],
    ids=["top bit", "narrowed", "rounded", "small values still count"],
)
def test_a_kernel_that_is_wrong_in_any_bit_of_an_integer_is_caught(bench, dtype, right, wrong):
    assert bench.establish(elementwise(f"C[i] = {right}", dtype=dtype)).default.outcome == "ok"
    assert bench.measure(elementwise(f"C[i] = {wrong}", dtype=dtype)).outcome == "wrong_result"


def test_a_function_too_slow_for_its_job_is_checked_through_its_twin(bench):
    source = kernels.plain_matmul(384, 512, 1024, "float16")
    library = bench.build(source, steps.BUILD_REFERENCE, is_heavy=True).content
    setup = Setup(kernels.parse(tvmscript=source)[0].signature, Conditions(), None, None)

    found = baseline.establish(bench.device, setup, 0, bench.build(source), library, 30, 0.005)

    assert found.default.outcome == "run_timeout"
    assert "all that a short job spares it" in found.default.error
    # Only the twin's sums in float16 can have shown how much they round.
    assert found.reference is not None
    assert found.rtol > default_rtol(setup.signature)


def test_integers_stay_small_enough_for_the_functions_own_rounding(bench):
    parameters = 'A: T.Buffer((512,), "int32"), C: T.Buffer((512,), "float32")'
    body = 'for i in range(512): C[i] = T.sin(T.Cast("float32", A[i]) * T.float32(0.3))'
    found = bench.establish(script(parameters, body))
    assert (found.default.outcome, found.rtol < 1e-3) == ("ok", True)


def test_an_in_place_buffer_is_restored_between_kernels(bench):
    bench.establish(elementwise("C[i] += A[i]"))

    assert [bench.measure(elementwise("C[i] += A[i]")).outcome for _ in "12"] == ["ok", "ok"]
    assert bench.measure(elementwise("C[i] = A[i]")).outcome == "wrong_result"


def test_half_precision_gets_room_for_rounding_but_not_for_a_missing_term(bench):
    source = kernels.plain_matmul(32, 32, 4096, "float16")

    found = bench.establish(source)

    assert 1e-2 < found.default.relative_error < found.rtol < 0.25
    assert bench.measure(source.replace("32, 32, 4096", "32, 32, 3900")).outcome == "wrong_result"


@pytest.mark.parametrize(
    "statement",
    [
        "C[i] = T.log(A[i])",
        "C[i // 2] = A[i // 2]",
        "C[i] = T.sin(A[i] * T.float32(123456789))",
        'C[i] = T.call_pure_extern("float32", "cosf", A[i])',
    ],
    ids=["needs positive inputs", "writes half", "differs when widened", "cannot be widened"],
)
def test_awkward_functions_still_get_a_reference_that_tells_right_from_wrong(bench, statement):
    assert bench.establish(elementwise(statement)).default.outcome == "ok"
    assert bench.measure(elementwise("C[i] = A[i] * A[i]")).outcome == "wrong_result"


def test_a_function_that_gives_only_nan_has_no_reference_until_its_range_is_given(bench):
    source = elementwise("C[i] = T.sqrt(A[i] - T.float32(5))")

    assert "NaN everywhere" in bench.establish(source).default.error
    assert bench.establish(source, ranges={0: (5, 6)}, flush_cache=True).default.outcome == "ok"


def test_the_reference_is_computed_in_float64(bench):
    source = script(
        'A: T.Buffer((1 << 22,), "float32"), C: T.Buffer((1,), "float32")',
        """
        C[0] = T.float32(0)
        for i in range(1 << 22):
            C[0] += A[i]
        """,
    )

    found = bench.establish(source, ranges={0: (0.999, 1.0)})

    assert found.default.relative_error > 1000 * np.finfo("float32").eps
