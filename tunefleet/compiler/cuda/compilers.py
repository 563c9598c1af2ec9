"""Turns CUDA source into a cubin, with NVRTC or nvcc.

Unlike TVM's own calls, these keep the assembler's report, and leave fast maths off: it trades
`tanh` and the like for approximations that are a thousand times less exact.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cuda import pathfinder

from tunefleet.compiler.patches.cuda_source import without_unused_traits
from tunefleet.core.libraries import Usage
from tunefleet.protocol.steps import CudaCompiler

_OPTIONS = (
    "--ptxas-options=-v",
    "--ptxas-options=--register-usage-level=10",
    "--diag-suppress=177",
)
_PROBE = """
#include <cuda/std/cstdint>
#include <cuda_fp16.h>
#include <mma.h>
extern "C" __global__ void probe(half* x) { *x = *x + *x; }
"""
_PROBE_ARCH = "sm_80"


@dataclass(frozen=True)
class Cubin:
    content: bytes
    usage: dict[str, Usage]
    """By kernel."""


def compile_cubin(source: str, arch: str, compiler: CudaCompiler) -> Cubin:
    content, report = (_with_nvrtc if compiler == "nvrtc" else _with_nvcc)(source, arch)
    return Cubin(content, read_report(report))


def try_compiler(compiler: CudaCompiler) -> None:
    """That it is installed proves little: it may lack its headers, or a host compiler."""
    compile_cubin(_PROBE, _PROBE_ARCH, compiler)


def read_report(report: str) -> dict[str, Usage]:
    def number(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    _, *parts = re.split(r"Compiling entry function '(\w+)'", report)
    return {
        name: Usage(
            registers=number(r"Used (\d+) registers", text),
            spilled_bytes=number(r"(\d+) bytes spill stores", text),
            shared_bytes=number(r"(\d+) bytes smem", text),
        )
        for name, text in zip(parts[::2], parts[1::2], strict=True)
    }


def _with_nvrtc(source: str, arch: str) -> tuple[bytes, str]:
    from cuda.bindings import nvrtc

    source = without_unused_traits(source)
    folders = dict.fromkeys(map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl")))
    options = [f"--gpu-architecture={arch}", "--device-as-default-execution-space", *_OPTIONS]
    # A cubin from its cache would come without a report.
    options += ["--no-cache", *(f"--include-path={folder}" for folder in folders if folder)]
    # NVRTC has no math.h.
    options += ["--define-macro=INFINITY=__int_as_float(0x7f800000)"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed: {_errors(log.decode(errors='replace'))}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _with_nvcc(source: str, arch: str) -> tuple[bytes, str]:
    if (nvcc := pathfinder.find_nvidia_binary_utility("nvcc")) is None:
        raise RuntimeError("nvcc is neither on PATH nor under CUDA_HOME")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(source)
        command = [nvcc, "--cubin", f"--gpu-architecture={arch}", *_OPTIONS, "kernels.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc failed: {_errors(done.stderr)}")
        return Path(folder, "kernels.cubin").read_bytes(), done.stderr


def _errors(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if re.search("error|fatal", line)]
    return "; ".join(lines[:3]) or log.strip()
