"""Tensors in another memory than this process's."""

from typing import NamedTuple

import tvm

from tunefleet.core.tensors import Array
from tunefleet_workers.measure.messages import Setup, Verdict
from tunefleet_workers.measure.runner import accuracy
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe, Reference


class Mirror(NamedTuple):
    role: str
    on_host: tvm.runtime.Tensor
    on_device: tvm.runtime.Tensor


class MirroredBuffers(Buffers):
    """Each has a twin on the host, where it is filled and checked as a CPU's would be."""

    def __init__(
        self,
        setup: Setup,
        recipe: Recipe,
        device: tvm.runtime.Device,
        widened: bool = False,
        memory: tvm.runtime.Device | None = None,
        each: accuracy.Mapper = map,
    ) -> None:
        self._mirrors: list[Mirror] = []
        super().__init__(setup, recipe, widened, memory, each)
        self.device = device
        self._mirrors = [
            Mirror(argument.role, on_host, on_host.copyto(device))
            for argument, on_host in zip(self._arguments, self.tensors, strict=True)
        ]
        self.tensors = [mirror.on_device for mirror in self._mirrors]
        self.constants = [self.tensors[position] for position in setup.conditions.constants]

    def reset(self, *roles: str) -> None:
        super().reset(*roles)
        if changed := [mirror for mirror in self._mirrors if mirror.role in roles]:
            for mirror in changed:
                mirror.on_host.copyto(mirror.on_device)
            self.device.sync()

    def outputs(self) -> dict[int, Array]:
        self._fetch()
        return super().outputs()

    def check(self, reference: Reference) -> Verdict:
        self._fetch()
        return super().check(reference)

    def _fetch(self) -> None:
        for mirror in self._mirrors:
            mirror.on_device.copyto(mirror.on_host)
        self.device.sync()
