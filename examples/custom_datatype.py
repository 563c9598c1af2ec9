"""Tunes a matmul over a complex type, and compares it with NumPy's."""

from pathlib import Path

import numpy as np
import tvm

import tunefleet

FOLDER = Path(__file__).with_name("cmpl")

with tunefleet.Client() as client:
    job = client.tune(FOLDER / "matmul.py", plugins=[FOLDER / "plugin.py"], trials=8)
    kernel = job.module()["main"]

rng = np.random.default_rng(0)
a, b, c = (
    (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype("complex64")
    for shape in ((64, 96), (96, 80), (64, 80))
)
# The kernel takes each value's bits, as an unsigned integer.
tensors = [tvm.runtime.tensor(array.view("uint64")) for array in (a, b, c)]
kernel(*tensors)
np.testing.assert_allclose(tensors[-1].numpy().view("complex64"), a @ b, atol=1e-4)
print("matches NumPy's complex64")
