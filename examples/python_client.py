"""Tunes TE tensors, measures schedules of your own, and uses what comes back."""

import tempfile

import numpy as np
import tvm
from tvm import s_tir, te

import tunefleet

a, b = te.placeholder((128, 96), name="A"), te.placeholder((96, 160), name="B")
k = te.reduce_axis((0, 96), "k")
c = te.compute((128, 160), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")
function = te.create_prim_func([a, b, c])


def by_hand(width: int) -> s_tir.Schedule:
    schedule = s_tir.Schedule(function)
    rows, columns, steps = schedule.get_loops(schedule.get_sblock("C"))
    outer, strip = schedule.split(columns, [None, width])
    schedule.reorder(outer, steps, strip)
    schedule.parallel(rows)
    schedule.vectorize(strip)
    return schedule


with tunefleet.Client() as client:
    own = client.tune(function, schedules=[by_hand(8), by_hand(32)], search=False)
    print(f"measured {own.status().trials} schedules of our own")

    job = client.submit([a, b, c], trials=8).wait()
    print(job.schedule().trace)
    kernel = job.module()["main"]
    with tempfile.TemporaryDirectory() as folder:
        print(*sorted(path.name for path in job.export(folder).iterdir()))

arrays = [np.random.rand(*map(int, tensor.shape)).astype("float32") for tensor in (a, b, c)]
tensors = [tvm.runtime.tensor(array) for array in arrays]
kernel(*tensors)
np.testing.assert_allclose(tensors[2].numpy(), arrays[0] @ arrays[1], rtol=1e-4)
print("matches NumPy")
