"""A GPU's health check: what a trial needs of it, with no user's code."""

import numpy as np
import tvm

from tunefleet_workers.measure.runner.gpu.cuda_runtime import runtime

_BYTES = 16 << 20
_PATTERN = 0xA5


def check_health(_: None) -> None:
    cuda = runtime()
    written = np.frombuffer(np.random.default_rng(0).bytes(_BYTES), np.uint8)
    tensor = tvm.runtime.tensor(written, cuda.device)
    if not np.array_equal(tensor.numpy(), written):
        raise ArithmeticError("its memory does not give back what was written")
    cuda.time(lambda: cuda.fill(tensor, _PATTERN))
    if (tensor.numpy() != _PATTERN).any():
        raise ArithmeticError("it fills its memory wrongly")
