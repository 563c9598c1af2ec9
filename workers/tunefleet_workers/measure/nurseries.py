"""How a device's runner is started."""

from pathlib import Path

from tunefleet.host.gpus import HostGpu
from tunefleet.protocol.children import ChildOptions, Turn
from tunefleet.service.children.nursery import Nursery

_RUNNER = "tunefleet_workers.measure.runner.kernel_steps"


def runtime_nursery(gpu: HostGpu | None) -> Nursery:
    """Its children load only TVM's runtime, and see only this GPU, whatever its number."""
    visible = gpu.uuid if gpu else ""
    return Nursery([_RUNNER], {"TVM_USE_RUNTIME_LIB": "1", "CUDA_VISIBLE_DEVICES": visible})


def plugins_nursery(gpu: HostGpu) -> Nursery:
    """Plugins need all of TVM. It imports nothing ahead, as most workers never see one."""
    return Nursery([], {"CUDA_VISIBLE_DEVICES": gpu.uuid})


def runner_options(
    memory_mb: int, lock_dir: Path, cores: tuple[int, ...], is_gpu: bool
) -> ChildOptions:
    """A GPU's runner owns no cores, but checks results on them, so it waits for a CPU's timings."""
    turn: Turn = "shared" if is_gpu else "exclusive"
    return ChildOptions(memory_mb << 20, lock_dir, turn, cores, maps_devices=is_gpu)
