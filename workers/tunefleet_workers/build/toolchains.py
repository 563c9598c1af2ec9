"""What this host can build for, and with what."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import get_args

from tunefleet.core.hardware import Hardware, cuda_toolchain
from tunefleet.core.traces import EMPTY_TRACE
from tunefleet.errors import BadInput
from tunefleet.host import gpus
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.steps import CudaCompiler
from tunefleet.service.children.handle import Child

_PROBE_LIMIT_S = 120


class NoCudaCompiler(BadInput):
    pass


@dataclass(frozen=True)
class Toolchains:
    linkers: dict[str, str]
    """By architecture."""
    cuda_compiler: CudaCompiler | None = None

    @property
    def names(self) -> list[str]:
        return [*self.linkers, *map(cuda_toolchain, self.linkers if self.cuda_compiler else ())]

    def request(
        self, hardware: Hardware, module_json: str, constants: tuple[int, ...]
    ) -> steps.BuildRequest:
        """All of a build but its trace."""
        cuda = None
        if hardware.gpu and self.cuda_compiler:
            cuda = steps.CudaBuild(self.cuda_compiler, hardware.gpu.shared_bytes)
        linker = self.linkers[hardware.architecture]
        return steps.BuildRequest(
            module_json, hardware.target, EMPTY_TRACE, constants, linker, cuda
        )


def installed_cuda_compilers() -> list[CudaCompiler]:
    """NVRTC first, as it takes a fraction of nvcc's time."""
    from cuda import pathfinder

    is_there = {
        "nvrtc": find_spec("cuda.bindings") is not None,
        "nvcc": pathfinder.find_nvidia_binary_utility("nvcc") is not None,
    }
    return [compiler for compiler in get_args(CudaCompiler) if is_there[compiler]]


def working_cuda_compiler(child: Child, wanted: str) -> CudaCompiler:
    """`wanted` is a compiler or `auto`. Raises `NoCudaCompiler`, which says why."""
    causes = []
    for compiler in installed_cuda_compilers():
        if wanted in (compiler, "auto"):
            try:
                child.run(steps.TRY_CUDA_COMPILER, compiler, _PROBE_LIMIT_S)
            except Fault as fault:
                causes.append(f"{compiler} cannot compile a kernel ({fault})")
            else:
                return compiler
    missing = "no CUDA compiler is installed" if wanted == "auto" else f"{wanted} is not installed"
    advice = "install CUDA 13's toolkit" if wanted == "nvcc" else gpus.INSTALL_ADVICE
    raise NoCudaCompiler(f"{'; '.join(causes) or missing}; {advice}")
