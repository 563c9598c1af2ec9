"""One kernel must be right at every size of its ranges, whatever was decided at a tuned size."""

import os
import random

import numpy as np
import pytest
import tvm

from tests.support import ranged_runs
from tests.support.kernels import HARDWARE
from tests.support.ranged_functions import CASES
from tunefleet.compiler.workloads import entry_module
from tunefleet.protocol.steps import RangedBuild, TunedSize
from tunefleet.ranged.objects import compile_ranged
from tunefleet.search.analysis.blocks import Unrecognised
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace

pytestmark = pytest.mark.slow

FIRST_SEED, ROUNDS = (
    int(os.environ.get(f"RANGED_{n}", d)) for n, d in (("SEED", 0), ("ROUNDS", 1))
)
ODD_SIZES = (0, 1, 2, 3, 5, 7, 13, 15, 16, 17, 31, 33, 37, 64, 67)


def draw_sizes(rng, ranges, least=0):
    def draw(each):
        odd = [size for size in ODD_SIZES if each.min <= size <= each.max]
        choices = each.min, each.max, rng.choice(odd), rng.randint(each.min, each.max)
        return max(least, rng.choice(choices))

    return tuple(map(draw, ranges))


def random_tuning(rng, case, hardware, sizes):
    twin = entry_module(ranged_runs.at_sizes(case.function, sizes))
    try:
        space = DeviceSpace(twin, hardware, case.constants)
    except Unrecognised:
        return TunedSize(sizes)
    return TunedSize(sizes, space.candidate(Chooser(rng)).decisions)


def compiled(case, tuned, hardware=HARDWARE):
    module_json = tvm.ir.save_json(entry_module(case.function))
    return compile_ranged(RangedBuild(module_json, hardware, case.ranges, tuned, case.constants))


def check(case, kernel, all_sizes, folder):
    (entry, packer), plain = (
        ranged_runs.load_kernel(kernel, folder),
        ranged_runs.plain_build(case.function),
    )
    packed = [tvm.runtime.empty(each.shape, each.dtype) for each in kernel.packed]
    for turn, sizes in enumerate(all_sizes):
        arrays = ranged_runs.random_arguments(case.function, sizes, case.constants)
        expected = [tvm.runtime.tensor(array) for array in arrays]
        plain(*expected, *sizes)
        *inputs, output = given = [ranged_runs.Guarded(array, turn % 2) for array in arrays]
        if packer and not turn:
            packer(*(inputs[n].tensor for n in kernel.constants), *packed)

        entry(*(inputs[n].tensor for n in kernel.kept), *packed, output.tensor, *sizes)

        for actual, wanted in zip(given, expected, strict=True):
            tolerance = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 3e-5}.get(wanted.dtype, 0)
            pair = actual.result().astype("float64"), wanted.numpy().astype("float64")
            np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=f"at {sizes}")


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + ROUNDS))
@pytest.mark.parametrize("name", CASES)
def test_random_decisions_give_the_right_result_at_random_sizes(name, seed, tmp_path):
    case, rng = CASES[name](), random.Random(f"{name} {seed}")
    shrunk = {"vector_bits": 256, "vector_registers": 16, "features": ()}
    narrower = shrunk if HARDWARE.vector_bits > 256 and rng.random() < 0.3 else {}
    hardware = HARDWARE.model_copy(update={"cores": rng.choice((2, 2, 3, 8)), **narrower})
    points = [tuple(each.usual for each in case.ranges), draw_sizes(rng, case.ranges, least=1)]
    points = rng.sample(points, rng.choice((1, 1, 2)))
    tuned = tuple(random_tuning(rng, case, hardware, sizes) for sizes in points)
    ends = [tuple(getattr(each, end) for each in case.ranges) for end in ("min", "max")]

    kernel = compiled(case, tuned, hardware)

    check(
        case, kernel, [*ends, *points, *(draw_sizes(rng, case.ranges) for _ in range(16))], tmp_path
    )
