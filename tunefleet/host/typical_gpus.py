"""A GPU to build for when only its compute capability is known."""

import platform
from typing import NamedTuple

from tunefleet.core.hardware import Gpu, Hardware
from tunefleet.errors import BadInput
from tunefleet.host.gpus import cuda_target

_RESERVED_KIB = 1


class _Typical(NamedTuple):
    """The first two hold for every model of the capability. The others only steer the search."""

    shared_kib: int
    resident_threads: int
    multiprocessors: int
    l2_mib: int
    bytes_per_cycle: int


_BY_CAPABILITY = {
    75: _Typical(64, 1024, 40, 4, 200),
    80: _Typical(163, 2048, 108, 40, 1100),
    86: _Typical(99, 1536, 72, 6, 400),
    87: _Typical(163, 1536, 16, 4, 160),
    89: _Typical(99, 1536, 128, 72, 400),
    90: _Typical(227, 2048, 132, 50, 1700),
    100: _Typical(227, 2048, 148, 126, 3900),
    120: _Typical(99, 1536, 170, 96, 740),
}
_CAUTIOUS = _Typical(99, 1024, 100, 32, 1000)


def typical_gpu(capability: int) -> Hardware:
    if capability < min(_BY_CAPABILITY):
        raise BadInput(f"sm_{capability} is too old: CUDA 13 builds for sm_75 and later")
    typical = _BY_CAPABILITY.get(capability, _CAUTIOUS)
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
    return Hardware(
        model=f"sm-{capability}",
        architecture=platform.machine(),
        target=cuda_target(capability, platform.machine(), thread_warp_size=32, **limits),
        cores=typical.multiprocessors,
        vector_bits=128,
        vector_registers=255,
        l1_bytes=(typical.shared_kib + _RESERVED_KIB) << 10,
        l2_bytes=typical.l2_mib << 20,
        gpu=Gpu(
            capability=capability,
            shared_bytes=typical.shared_kib << 10,
            resident_threads=typical.resident_threads,
            bytes_per_cycle=typical.bytes_per_cycle,
        ),
    )
