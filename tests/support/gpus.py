"""GPUs as their driver would describe them, and building and running for one."""

import os
import random
from contextlib import ExitStack
from unittest import mock

from tests.support import emulated_gpu, kernels
from tunefleet import gpus
from tunefleet.child.handle import Child
from tunefleet.compiler import build, traces
from tunefleet.kernel import EMPTY_TRACE, Conditions, Tolerance
from tunefleet.steps import BuildRequest, CudaBuild
from tunefleet_scheduler.search.choices import Chooser
from tunefleet_scheduler.search.gpu.machine import Unfit
from tunefleet_scheduler.search.gpu.space import GpuSpace
from tunefleet_workers.measure import baseline
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import Setup, TrialRequest
from tunefleet_workers.measure.runners import runner_options, runtime_nursery

H100 = gpus.describe_hardware(*emulated_gpu.H100)
A100 = gpus.describe_hardware(*emulated_gpu.A100)


def request_for(function, trace=EMPTY_TRACE, compiler="nvrtc", hardware=H100):
    cuda = CudaBuild(compiler, hardware.gpu.shared_bytes)
    return BuildRequest(function.module_json, hardware.target, trace, cuda=cuda)


def random_traces(function, count, hardware=H100, seed=0, **kept):
    """Of schedules that fit. A decision is kept wherever its name ends in a keyword."""
    space, rng, found = GpuSpace(kernels.module_of(function), hardware), random.Random(seed), {}

    class Steered(Chooser):
        def choose(self, name, options):
            return super().choose(name, [kept[name]] if kept.get(name) in options else options)

    for _ in range(50 * count):
        candidate = space.candidate(Steered(rng))
        if len(found) < count and candidate.key not in found:
            try:
                found[candidate.key] = traces.encode(space.schedule(candidate).trace)
            except Unfit:
                continue
    return list(found.values())


class GpuBench(ExitStack):
    """Builds in this process, and runs in a real runner: on `gpu`, or else on an emulated one."""

    def __init__(self, folder, gpu=None):
        super().__init__()
        environment, self.sources = {}, []
        if gpu is None:
            emulated = emulated_gpu.EmulatedGpus(folder)
            gpu = gpus.HostGpu(index=0, uuid=emulated_gpu.uuid_of(0), hardware=H100)
            environment, self.sources = (
                emulated.environment,
                self.enter_context(emulated.compiling()),
            )
        with mock.patch.dict(os.environ, environment):
            nursery = self.enter_context(runtime_nursery(gpu))
        self.hardware = gpu.hardware
        self.runner = self.enter_context(
            Child(nursery.address, runner_options(4096, folder, (), is_gpu=True))
        )
        self.device = Device(self.runner, is_gpu=True)

    def establish(self, function, **conditions):
        self.function, request = function, request_for(function, hardware=self.hardware)
        setup = Setup(function.signature, Conditions(**conditions), None, None)
        libraries = build.build_candidate(request), build.build_reference(request).content
        self.baseline = baseline.establish(self.device, setup, 0, *libraries, 60)
        return self.baseline

    def measure(self, trace=EMPTY_TRACE, function=None, timed=False, limit_s=60):
        request = request_for(function or self.function, trace, hardware=self.hardware)
        library, tolerance = build.build_candidate(request), Tolerance(rtol=self.baseline.rtol)
        return self.device.measure(1, TrialRequest(library, limit_s, tolerance, timed=timed))
