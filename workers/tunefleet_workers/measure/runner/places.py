"""Where this runner's kernels run: on its own cores, on its board, or on its GPU."""

from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.core.libraries import Library
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.measure.runner import timing
from tunefleet_workers.measure.runner.board import link
from tunefleet_workers.measure.runner.board.kernels import BoardBuffers, BoardKernel
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe
from tunefleet_workers.measure.runner.gpu.kernels import GpuBuffers, GpuKernel


def start_threads() -> None:
    """Those of the CPU that runs kernels, or a GPU's references."""
    link.current.start_threads() if link.current else start_thread_pool()


def uses_own_cores(on_gpu: bool) -> bool:
    return not on_gpu and link.current is None


def new_buffers(setup: Setup, recipe: Recipe, on_gpu: bool, widened: bool = False) -> Buffers:
    if on_gpu:
        return GpuBuffers(setup, recipe)
    return (BoardBuffers if link.current else Buffers)(setup, recipe, widened)


def load(binary: Library, buffers: Buffers, entry: str = "main") -> timing.Kernel:
    """Beside its tensors."""
    kinds = {GpuBuffers: GpuKernel, BoardBuffers: BoardKernel, Buffers: timing.Kernel}
    return kinds[type(buffers)](binary, buffers, entry)
