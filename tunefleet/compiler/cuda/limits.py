"""Refuses kernels that the GPU could not launch, or that are not worth its time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches.shared_memory import DYNAMIC_TAG, PASS_NAME, is_launch
from tunefleet.core.libraries import Usage

_LONGEST = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535, "threadIdx.z": 64}
_TOLERABLE_SPILL_BYTES = 256
"""For each thread. A few spilled registers stay in L1, and the fastest kernel may have some."""


class OverLimit(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    kernel: str
    sizes: dict[str, int]
    """By TVM's tag, such as `threadIdx.x`."""

    @property
    def threads(self) -> int:
        return math.prod(size for tag, size in self.sizes.items() if tag.startswith("threadIdx"))


@tvm.instrument.pass_instrument
class LaunchReader:
    """Notes each kernel's launch while a module is lowered."""

    def __init__(self, launches: list[Launch]) -> None:
        self._launches = launches

    def run_after_pass(self, module: tvm.IRModule, info: Any) -> None:
        if info.name != PASS_NAME:
            return
        for function in module.functions.values():
            for call in find_all(function.body, tvm.ir.Call):
                if is_launch(call):
                    tags = [str(tag) for tag in call.attrs.launch_params]
                    sizes = zip(tags, call.args[len(call.args) - len(tags) :], strict=True)
                    fixed = {tag: int(size) for tag, size in sizes if isinstance(size, tirx.IntImm)}
                    self._launches.append(Launch(str(call.args[0].value), fixed))


def check_launch(launch: Launch, target: Mapping[str, Any]) -> None:
    if launch.threads > (most := target["max_threads_per_block"]):
        raise OverLimit(f"a block has {launch.threads} threads, and the GPU allows {most}")
    for tag, longest in _LONGEST.items():
        if launch.sizes.get(tag, 1) > longest:
            raise OverLimit(f"{tag} runs to {launch.sizes[tag]}, and the GPU allows {longest}")


def check_shared_memory(launch: Launch, usage: Usage, allowed_bytes: int) -> None:
    if (needed := usage.shared_bytes + launch.sizes.get(DYNAMIC_TAG, 0)) > allowed_bytes:
        raise OverLimit(
            f"a block needs {needed:,} bytes of shared memory, and the GPU allows {allowed_bytes:,}"
        )


def check_spills(usage: Usage) -> None:
    if usage.spilled_bytes > _TOLERABLE_SPILL_BYTES:
        raise OverLimit(
            f"each thread spills {usage.spilled_bytes:,} bytes beyond its {usage.registers} "
            "registers; give a thread less to hold"
        )
