"""Tensors and kernels on a board."""

from typing import Any

import tvm

from tunefleet.compiler.host_tensors import as_array
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.measure.runner import timing
from tunefleet_workers.measure.runner.board import link
from tunefleet_workers.measure.runner.buffers import Recipe
from tunefleet_workers.measure.runner.mirrors import MirroredBuffers


def the_board() -> link.Link:
    assert link.current is not None
    return link.current


class BoardBuffers(MirroredBuffers):
    def __init__(self, setup: Setup, recipe: Recipe, widened: bool = False) -> None:
        super().__init__(setup, recipe, the_board().device, widened)
        self._digests = {
            id(mirror): _digest(mirror.on_host, mirror.on_device)
            for mirror in self._mirrors
            if mirror.role == "input"
        }

    def _fetch(self) -> None:
        """An input crosses the network only if a kernel has changed it."""
        for mirror in self._mirrors:
            known = self._digests.get(id(mirror))
            if known is None or known != _digest(mirror.on_host, mirror.on_device):
                mirror.on_device.copyto(mirror.on_host)


class BoardKernel(timing.Kernel):
    def run(self) -> float:
        if self._cold:
            flush = the_board().session.get_function(timing.FLUSH)
            flush(self._tensors[0], *self._cold)
        self.latest_s = self._mean_of(1)
        self._shortest_s = min(self._shortest_s, self.latest_s)
        return self.latest_s

    def _load(self, content: bytes) -> Any:
        return the_board().load(content)

    def _mean_of(self, count: int) -> float:
        return mean_time(self._module, self._entry, count, *self._tensors)


def mean_time(module: Any, entry: str, count: int, *arguments: object) -> float:
    """On the board's own clock, so that the network plays no part."""
    return max(int(the_board().call("time", module, entry, count, *arguments)), 1) / 1e9 / count


def _digest(on_host: tvm.runtime.Tensor, on_board: tvm.runtime.Tensor) -> int:
    return int(the_board().call("digest", on_board, as_array(on_host).nbytes))
