"""Kernels that run on several threads, on a cluster that has all of this machine's cores."""

import numpy as np
import pytest

from tests.support import kernels
from tests.support.program import Site

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("host"), cores="").up("--devices", "cpu") as cluster:
        yield cluster


def test_correct_kernels_that_round_or_update_in_place_all_pass(host):
    long_sum = kernels.script(
        'A: T.Buffer((1 << 24,), "float32"), C: T.Buffer((), "float32")',
        """
        for x in range(1 << 24):
            with T.sblock("sum"):
                i = T.axis.reduce(1 << 24, x)
                with T.init():
                    C[()] = T.float32(0)
                C[()] += A[i]
        """,
    )
    workloads = [
        {"tvmscript": kernels.plain_matmul(32, 64, 4096, "float16"), "name": "half"},
        {"tvmscript": long_sum, "name": "sum"},
        {"tvmscript": kernels.elementwise("C[i] += A[i]", 1 << 20), "name": "add"},
    ]

    job = host.tune(*workloads, trials=12)

    assert [(task["trials"], task["outcomes"]["ok"]) for task in job["tasks"]] == [(4, 4)] * 3
    for trial in host.trials(job["id"]):
        if trial["task"] != job["tasks"][0]["id"] and kernels.HARDWARE.cores > 1:
            assert "Parallel" in [instruction[0] for instruction in trial["trace"][0]]
    a, c = RNG.random((2, 1 << 20), "float32")
    add = kernels.load(host.export(job["id"]) / "add.so")
    np.testing.assert_array_equal(kernels.run(add, a, c), a + c)
