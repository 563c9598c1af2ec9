"""An H100 as its driver would describe it, and building for one."""

from tests.support import emulated_gpu
from tunefleet import gpus
from tunefleet.kernel import EMPTY_TRACE
from tunefleet.steps import BuildRequest, CudaBuild

H100 = gpus.describe_hardware(*emulated_gpu.H100)
A100 = gpus.describe_hardware(*emulated_gpu.A100)


def request_for(function, trace=EMPTY_TRACE, compiler="nvrtc", hardware=H100):
    cuda = CudaBuild(compiler, hardware.gpu.shared_bytes)
    return BuildRequest(function.module_json, hardware.target, trace, cuda=cuda)
