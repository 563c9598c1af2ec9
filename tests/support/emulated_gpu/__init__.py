"""A stand-in for NVIDIA's driver, under which TVM's own CUDA runtime runs kernels on the CPU.

It shows that schedules compute the right values and that the runner's calls fit together. Its
times mean nothing, so no test lets one reach a database: it can run only the kernels built inside
`compiling`, and never those of a build worker.
"""

import re
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tunefleet.compiler.cuda import libraries

HERE = Path(__file__).parent

# By `CUdevice_attribute`, from NVIDIA's specifications. L2 is small, so that a flush is quick.
_COMMON = {1: 1024, 8: 49152, 10: 32, 12: 65536, 38: 1 << 20, 39: 2048, 76: 0}
H100 = (
    "NVIDIA H100 80GB HBM3",
    _COMMON | {13: 1980000, 16: 132, 36: 2619000, 37: 5120, 75: 9, 81: 233472, 97: 232448},
)
A100 = (
    "NVIDIA A100-SXM4-40GB",
    _COMMON | {13: 1410000, 16: 108, 36: 1215000, 37: 5120, 75: 8, 81: 167936, 97: 166912},
)


def uuid_of(index):
    return f"GPU-{uuid.UUID(bytes=bytes([0xA0 + index] * 16))}"


class EmulatedGpus:
    def __init__(self, folder, models=(H100,), driver_version=13000):
        self.folder = folder
        self.environment = {"LD_LIBRARY_PATH": str(folder)}
        rows = [
            f'{{"{name}", "{uuid_of(n)}", {0xA0 + n}, {{{_pairs(attributes)}}}}}'
            for n, (name, attributes) in enumerate(models)
        ]
        (folder / "gpus.h").write_text(
            "struct Model { const char *name, *uuid_text; int uuid_byte; "
            "std::map<int, int> attributes; };\n"
            f"const std::vector<Model> models = {{{', '.join(rows)}}};\n"
            f'const int driver_version = {driver_version};\nconst char* folder = "{folder}";\n'
        )
        (folder / "versions").write_text("libcudart.so.13 { global: *; };")
        runtime = ["-Wl,--version-script=versions,-soname=libcudart.so.13", "-olibcudart.so.13"]
        self._compile(HERE / "driver.cpp", *runtime)
        # The driver's calls are found in the runtime, which it so loads ahead of NVIDIA's own.
        self._compile(
            "-Wl,--no-as-needed,-soname=libcuda.so.1", "libcudart.so.13", "-olibcuda.so.1"
        )

    def without_a_runtime(self):
        """Leaves only the driver, as on a host that has no toolkit."""
        self._compile(HERE / "driver.cpp", "-Wl,-soname=libcuda.so.1", "-olibcuda.so.1")
        (self.folder / "libcudart.so.13").unlink()

    @contextmanager
    def compiling(self):
        """Whatever this process builds for CUDA meanwhile can run."""
        real = libraries.compile_cubin

        def for_both(source, *arguments):
            cubin = real(source, *arguments)
            name = _hash_of(cubin.content)
            (self.folder / f"{name}.cpp").write_text(_for_cpu(source, cubin.usage))
            checks = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
            self._compile(f"{name}.cpp", "libcudart.so.13", f"-o{name}.so", *checks)
            return cubin

        with mock.patch.object(libraries, "compile_cubin", for_both):
            yield

    def _compile(self, *arguments):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-I.", f"-I{HERE}", *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]


def _pairs(attributes):
    return ", ".join(f"{{{key}, {value}}}" for key, value in attributes.items())


def _hash_of(cubin):
    total = 0
    for byte in cubin[: int.from_bytes(cubin[40:48], "little")]:
        total = (total * 257 + byte) % 36028797018963913
    return total


def _as_call(asm):
    operands = re.sub(r'"[+=]\w"', "ptx::ref", asm[2].replace('"memory"', ""))
    parts = re.sub(r'"\w"', "ptx::val", operands).split(" :")
    return f"PTX({', '.join([asm[1], *filter(str.strip, parts)])});"


def _for_cpu(source, usage):
    starts = 'extern "C" __global__', "#ifndef tunefleet_", "#define TUNEFLEET_INLINE"
    kernels = source[min(source.index(start) for start in starts if start in source) :]
    kernels, uses_ptx = re.subn(r'asm volatile\((".*?")(.*)\);', _as_call, kernels)
    kernels = re.sub(
        r"extern __shared__ .*?(\w+) (\w+)\[\];",
        r"\1* \2 = (\1*)emulated_dynamic_shared;",
        kernels,
    )
    kernels = re.sub(r"__shared__ (alignas\(\d+\))?(.*);", r"\1 static \2 SHARED;", kernels)
    headers = ['#include "language.h"', '#include "ptx.h"' * bool(uses_ptx)]
    exports = (f"EXPORT({name}, {used.shared_bytes})" for name, used in usage.items())
    return "\n".join([*headers, kernels, *exports])
