"""An operator with two implementations, inputs of its own and a reference.

It is a plugin too: tunefleet tune covariance:rows=512,columns=64 --plugin THIS_FILE
"""

from collections.abc import Sequence

import numpy as np
from tvm import te

import tunefleet
from tunefleet.kernel import Argument


def _means(x: te.Tensor) -> te.Tensor:
    r = te.reduce_axis((0, x.shape[0]), "r")
    return te.compute(x.shape[1:], lambda j: te.sum(x[r, j] / x.shape[0], r), "mean")


def centred(rows: int, columns: int, dtype: str) -> list[te.Tensor]:
    x, r = te.placeholder((rows, columns), dtype, "X"), te.reduce_axis((0, rows), "r")
    mean = _means(x)
    d = te.compute(x.shape, lambda i, j: (x[i, j] - mean[j]) / rows**0.5, "centred")
    return [x, te.compute((columns, columns), lambda i, j: te.sum(d[r, i] * d[r, j], r), "C")]


def moments(rows: int, columns: int, dtype: str) -> list[te.Tensor]:
    x, r = te.placeholder((rows, columns), dtype, "X"), te.reduce_axis((0, rows), "r")
    mean = _means(x)
    raw = te.compute((columns, columns), lambda i, j: te.sum(x[r, i] * x[r, j], r), "raw")
    return [x, te.compute(raw.shape, lambda i, j: raw[i, j] / rows - mean[i] * mean[j], "C")]


def measurements(rng: np.random.Generator, inputs: Sequence[Argument]) -> list[np.ndarray]:
    """Off centre, so that an implementation which forgot the means would fail."""
    return [rng.normal(0.5, 1, argument.shape) for argument in inputs]


plugin = tunefleet.Plugin(
    operators=[tunefleet.Operator("covariance", {"centred": centred, "moments": moments})],
    inputs={"covariance": measurements},
    references={"covariance": lambda x: np.cov(x, rowvar=False, bias=True)},
)

if __name__ == "__main__":
    with tunefleet.Client() as client:
        job = client.tune("covariance:rows=512,columns=64", plugins=[plugin], trials=16)
    (winner,) = (task for task in job.status().tasks if task.chosen)
    print(f"chosen: {winner.name}")
