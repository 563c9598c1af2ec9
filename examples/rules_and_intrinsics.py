"""Gives the search a schedule rule, and a tensor intrinsic that calls a micro-kernel in C."""

from tvm import s_tir
from tvm.s_tir.schedule import SBlockRV
from tvm.script import tirx as T

import tunefleet

MICRO_KERNEL = """
int update_4x16(float* restrict sums, const float* scales, const float* rows, int stride) {
  for (int k = 0; k < 4; k++)
    for (int j = 0; j < 16; j++) sums[j] += scales[k] * rows[k * stride + j];
  return 0;
}
"""


@T.prim_func(s_tir=True)
def description(a: T.handle, b: T.handle, c: T.handle) -> None:
    A = T.match_buffer(a, (4,), "float32", offset_factor=1)
    B = T.match_buffer(b, (4, 16), "float32", offset_factor=1)
    C = T.match_buffer(c, (16,), "float32", offset_factor=1)
    with T.sblock("root"):
        T.reads(C[0:16], A[0:4], B[0:4, 0:16])
        T.writes(C[0:16])
        for column, step in T.grid(16, 4):
            with T.sblock("update"):
                j, k = T.axis.remap("SR", [column, step])
                C[j] = C[j] + A[k] * B[k, j]


@T.prim_func(s_tir=True)
def implementation(a: T.handle, b: T.handle, c: T.handle) -> None:
    stride = T.int32()
    A = T.match_buffer(a, (4,), "float32", offset_factor=1)
    B = T.match_buffer(b, (4, 16), "float32", offset_factor=1, strides=[stride, 1])
    C = T.match_buffer(c, (16,), "float32", offset_factor=1)
    with T.sblock("root"):
        T.reads(C[0:16], A[0:4], B[0:4, 0:16])
        T.writes(C[0:16])
        pointers = T.meta_var((C.access_ptr("rw"), A.access_ptr("r"), B.access_ptr("r")))
        T.evaluate(T.call_extern("int32", "update_4x16", *pointers, stride))


def strips(schedule: s_tir.Schedule, block: SBlockRV) -> list[s_tir.Schedule] | None:
    """The search chooses what is sampled: here, the strip's width."""
    if len(loops := schedule.get_loops(block)) != 3:
        return None
    rows, columns, steps = loops
    outer, strip = schedule.split(columns, schedule.sample_perfect_tile(columns, 2, 64))
    schedule.reorder(outer, steps, strip)
    schedule.parallel(rows)
    schedule.vectorize(strip)
    return [schedule]


plugin = tunefleet.Plugin(
    rules=[strips],
    intrinsics={"example_4x16": (description, implementation)},
    c_sources=[MICRO_KERNEL],
)

if __name__ == "__main__":
    with tunefleet.Client() as client:
        job = client.tune("matmul:m=96,n=128,k=80", plugins=[plugin], trials=24)
    print(f"job {job.id}")
