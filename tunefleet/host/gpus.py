"""This host's NVIDIA GPUs, as their driver describes them.

The driver is asked in a process of its own, since a process that has started CUDA cannot fork.
"""

import ctypes
import fcntl
import json
import os
import platform
import re
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path

from pydantic import BaseModel

from tunefleet.core.hardware import Gpu, Hardware
from tunefleet.errors import BadInput
from tunefleet.host import processes

INSTALL_ADVICE = "run `pip install 'tunefleet[cuda]'`"

_DRIVER = "libcuda.so.1"
_OLDEST_DRIVER, _OLDEST_CAPABILITY = 13000, 75
"""What CUDA 13 needs, which TVM's wheel is built with."""
_QUERY_LIMIT_S = 60
_REGISTERS_PER_THREAD, _WIDEST_LOAD_BITS = 255, 128


class _Attribute(IntEnum):
    """The values of `CUdevice_attribute`."""

    THREADS_PER_BLOCK = 1
    STATIC_SHARED_BYTES = 8
    WARP_SIZE = 10
    REGISTERS_PER_BLOCK = 12
    CLOCK_KHZ = 13
    MULTIPROCESSORS = 16
    MEMORY_CLOCK_KHZ = 36
    MEMORY_BUS_BITS = 37
    L2_BYTES = 38
    RESIDENT_THREADS = 39
    MAJOR = 75
    MINOR = 76
    MULTIPROCESSOR_SHARED_BYTES = 81
    SHARED_BYTES = 97


class HostGpu(BaseModel, frozen=True):
    index: int
    uuid: str
    hardware: Hardware


class NoGpu(BadInput):
    pass


def has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def find_gpus() -> list[HostGpu]:
    """In CUDA's order, and within CUDA_VISIBLE_DEVICES. Raises `NoGpu`, which says why."""
    if not has_driver():
        raise NoGpu(
            f"this host has no NVIDIA driver ({_DRIVER} does not load); in a container, "
            "start it with --gpus"
        )
    command = processes.python_module(__name__)
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise NoGpu(f"NVIDIA's driver gave no answer in {_QUERY_LIMIT_S} s") from None
    if done.returncode:
        raise NoGpu((done.stderr.strip().splitlines() or ["NVIDIA's driver crashed"])[-1])
    return [HostGpu.model_validate(found) for found in json.loads(done.stdout)]


def select(device: str, found: Sequence[HostGpu]) -> list[HostGpu]:
    """`cuda` means all of them, and `cuda:N` or `cuda:UUID` one."""
    _, _, wanted = device.lower().partition(":")
    if chosen := [gpu for gpu in found if wanted in ("", str(gpu.index), gpu.uuid.lower())]:
        return chosen
    raise BadInput(f"this host has no device '{device}'; choose from {listing(found)}")


def listing(found: Sequence[HostGpu]) -> str:
    return ", ".join(f"cuda:{gpu.index} ({gpu.hardware.model})" for gpu in found)


def lock(gpu: HostGpu, folder: Path) -> int:
    """Own the GPU until the returned descriptor is closed, or this process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = os.open(folder / f"{gpu.uuid}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        raise BadInput(
            f"the GPU's lock in {folder} cannot be opened ({error.strerror}); "
            "set another TUNEFLEET_LOCK_DIR"
        ) from None
    try:
        # Not `flock`, which a forked process would keep after this one has been killed.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(file)
        raise BadInput(
            f"cuda:{gpu.index} ({gpu.uuid}) already has a measure worker, and two would disturb "
            "each other's timings; stop that one, or choose another GPU"
        ) from None
    return file


def load_runtime() -> ctypes.CDLL:
    """NVIDIA's runtime library, from its wheel or from the toolkit."""
    from cuda import pathfinder

    try:
        pathfinder.load_nvidia_dynamic_lib("cudart")
        return ctypes.CDLL("libcudart.so.13")
    except (OSError, RuntimeError):
        raise NoGpu(f"CUDA 13's libcudart is not installed; {INSTALL_ADVICE}") from None


def cuda_target(capability: int, architecture: str, **limits: int) -> dict[str, object]:
    # As TVM names them. The host's code uses no extensions, since a class's CPUs may differ.
    arch = f"sm_{capability}" + "a" * (capability >= 90)
    host = {"kind": "llvm", "mtriple": f"{architecture}-linux-gnu"}
    return {"kind": "cuda", "arch": arch, **limits, "host": host}


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(_DRIVER)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            cause = (text.value or b"unknown error").decode()
            raise NoGpu(f"NVIDIA's driver says: {cause} ({function}); see `nvidia-smi`")

    def number(self, function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        self.call(function, ctypes.byref(value), *arguments)
        return value.value

    def describe(self, index: int) -> HostGpu:
        device = self.number("cuDeviceGet", index)
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDeviceGetUuid_v2", identity, device)
        facts = {a.value: self.number("cuDeviceGetAttribute", a.value, device) for a in _Attribute}
        return HostGpu(
            index=index,
            uuid=f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{uuid.UUID(bytes=identity.raw)}",
            hardware=describe_hardware(name.value.decode(errors="replace"), facts),
        )


def describe_hardware(name: str, facts: Mapping[int, int]) -> Hardware:
    """From the driver's name for the GPU, and its attributes by number."""
    model = "-".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word != "nvidia")
    capability = 10 * facts[_Attribute.MAJOR] + facts[_Attribute.MINOR]
    # Memory moves data on both edges of its clock.
    bytes_per_ms = 2 * facts[_Attribute.MEMORY_CLOCK_KHZ] * facts[_Attribute.MEMORY_BUS_BITS] / 8
    return Hardware(
        model=model,
        architecture=platform.machine(),
        target=cuda_target(
            capability,
            platform.machine(),
            max_threads_per_block=facts[_Attribute.THREADS_PER_BLOCK],
            max_shared_memory_per_block=facts[_Attribute.STATIC_SHARED_BYTES],
            thread_warp_size=facts[_Attribute.WARP_SIZE],
            registers_per_block=facts[_Attribute.REGISTERS_PER_BLOCK],
            l2_cache_size_bytes=facts[_Attribute.L2_BYTES],
        ),
        cores=facts[_Attribute.MULTIPROCESSORS],
        vector_bits=_WIDEST_LOAD_BITS,
        vector_registers=_REGISTERS_PER_THREAD,
        l1_bytes=facts[_Attribute.MULTIPROCESSOR_SHARED_BYTES],
        l2_bytes=facts[_Attribute.L2_BYTES],
        gpu=Gpu(
            capability=capability,
            shared_bytes=facts[_Attribute.SHARED_BYTES],
            resident_threads=facts[_Attribute.RESIDENT_THREADS],
            bytes_per_cycle=max(1, round(bytes_per_ms / max(1, facts[_Attribute.CLOCK_KHZ]))),
        ),
    )


def _query() -> list[HostGpu]:
    driver = _Driver()
    driver.call("cuInit", 0)
    if (version := driver.number("cuDriverGetVersion")) < _OLDEST_DRIVER:
        raise NoGpu(
            f"NVIDIA's driver is for CUDA {version // 1000}, and TVM needs 13; "
            "install driver 580 or later"
        )
    load_runtime()
    found = map(driver.describe, range(driver.number("cuDeviceGetCount")))
    usable = [
        g for g in found if g.hardware.gpu and g.hardware.gpu.capability >= _OLDEST_CAPABILITY
    ]
    if not usable:
        raise NoGpu("this host has no GPU of compute capability 7.5 or later, which CUDA 13 needs")
    return usable


if __name__ == "__main__":
    try:
        print(json.dumps([gpu.model_dump() for gpu in _query()]))
    except NoGpu as error:
        raise SystemExit(str(error)) from None
