"""Kernels that a GPU could not launch, or would run from spilled registers, never reach it."""

import pytest

from tests.support import gpus, kernels
from tunefleet.compiler.build import build_candidate
from tunefleet.compiler.cuda.limits import OverLimit

pytestmark = pytest.mark.slow

FUNCTION = kernels.parse_operator("matmul:m=2048,n=2048,k=2048")


def tiled(threads, columns=1, shared_rows=0):
    """Each thread sums `columns` results in registers."""

    def write(schedule):
        block = schedule.get_sblock("C")
        i, j, k = schedule.get_loops(block)
        outer, thread, inner = schedule.split(schedule.fuse(i, j), [None, threads, columns])
        steps, step = schedule.split(k, [None, shared_rows or 1])
        schedule.reorder(steps, step, inner)
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        schedule.unroll(inner)
        schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), thread)
        if shared_rows:
            schedule.compute_at(schedule.cache_read(block, 1, "shared.dyn"), steps)
        schedule.decompose_reduction(block, steps)

    return kernels.trace_of(FUNCTION, write)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"threads": 2048}, "a block has 2048 threads, and the GPU allows 1024"),
        ({"threads": 256, "shared_rows": 256}, "262,144 bytes of shared memory, .* 232,448"),
        ({"threads": 1024, "columns": 256}, "each thread spills"),
    ],
)
def test_a_kernel_over_a_limit_is_refused_with_its_figures(shape, cause):
    with pytest.raises(OverLimit, match=cause):
        build_candidate(gpus.request_for(FUNCTION, tiled(**shape)))


def test_the_limit_on_shared_memory_is_that_of_the_class():
    trace = tiled(256, shared_rows=192)

    assert gpus.architecture_of(build_candidate(gpus.request_for(FUNCTION, trace))) == "sm_90a"
    with pytest.raises(OverLimit, match="166,912"):
        build_candidate(gpus.request_for(FUNCTION, trace, hardware=gpus.A100))
