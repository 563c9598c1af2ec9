"""GPUs as their driver would describe them, and building and running for one."""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import tvm
from cuda import pathfinder

from tests.support import emulated_gpu, kernels, onnx_models
from tunefleet.compiler import build, traces
from tunefleet.core.conditions import Conditions, Tolerance
from tunefleet.core.traces import EMPTY_TRACE
from tunefleet.host import gpus
from tunefleet.models import assembly
from tunefleet.protocol.steps import BuildRequest, CudaBuild, ModelBuild
from tunefleet.ranged import on_gpu
from tunefleet.search.choices import Chooser
from tunefleet.search.gpu.machine import Unfit
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.service.children.handle import Child
from tunefleet_workers.measure import baseline
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import Setup, TrialRequest
from tunefleet_workers.measure.nurseries import plugins_nursery, runner_options, runtime_nursery

H100 = gpus.describe_hardware(*emulated_gpu.H100)
A100 = gpus.describe_hardware(*emulated_gpu.A100)

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")


@cache
def disassemble(library):
    """Of the first cubin in a library or its bytes, where TVM has put its size before it."""
    content = getattr(library, "content", library)
    start = content.index(b"\x7fELF", 1)
    size = int.from_bytes(content[start - 8 : start], "little")
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(content[start : start + size])
        cubin.flush()
        tool = pathfinder.find_nvidia_binary_utility("nvdisasm")
        return subprocess.check_output([tool, cubin.name], text=True)


def architecture_of(library):
    return re.search(r"\.target\s+(\w+)", disassemble(library))[1]


def request_for(function, trace=EMPTY_TRACE, compiler="nvrtc", hardware=H100):
    cuda = CudaBuild(compiler, hardware.gpu.shared_bytes)
    return BuildRequest(function.module_json, hardware.target, trace, function.constants, cuda=cuda)


def source_of(function, trace, hardware=H100):
    module = traces.scheduled(kernels.module_of(function), trace)
    with mock.patch.dict(os.environ, TVM_COMPILE_FORCE_FALLBACK="1"):
        return tvm.tirx.build(module, target=hardware.target).imports[0].inspect_source("cuda")


def random_traces(function, count, hardware=H100, seed=0, skipped=Unfit, **kept):
    """Of schedules that fit. A decision is kept wherever its name ends in a keyword."""
    space, rng, found = (
        GpuSpace(kernels.module_of(function), hardware, function.constants),
        random.Random(seed),
        {},
    )

    class Steered(Chooser):
        def choose(self, name, options):
            return super().choose(name, [kept[name]] if kept.get(name) in options else options)

    for _ in range(50 * count):
        candidate = space.candidate(Steered(rng))
        if len(found) < count and candidate.key not in found:
            try:
                found[candidate.key] = traces.encode(space.schedule(candidate).trace)
            except skipped:
                continue
    return list(found.values())


class GpuBench(ExitStack):
    """Builds in this process, and runs in a real runner: on `gpu`, or else on an emulated one."""

    def __init__(self, folder, gpu=None):
        super().__init__()
        environment = {}
        if gpu is None:
            emulated = emulated_gpu.EmulatedGpus(folder)
            gpu = gpus.HostGpu(index=0, uuid=emulated_gpu.uuid_of(0), hardware=H100)
            environment = emulated.environment
            self.enter_context(emulated.compiling())
        with mock.patch.dict(os.environ, environment):
            nursery, whole = (
                self.enter_context(of(gpu)) for of in (runtime_nursery, plugins_nursery)
            )
        self.hardware, self._environment = gpu.hardware, os.environ | environment
        self.runner = self.enter_context(
            Child(nursery.address, runner_options(4096, folder, (), is_gpu=True), whole.address)
        )
        self.device = Device(self.runner, is_gpu=True)

    def establish(self, function, **conditions):
        self.function, request = function, request_for(function, hardware=self.hardware)
        setup = Setup(
            function.signature, Conditions(constants=function.constants, **conditions), None, None
        )
        libraries = build.build_candidate(request), build.build_reference(request).content
        self.baseline = baseline.establish(self.device, setup, 0, *libraries, 60)
        return self.baseline

    def measure(self, trace=EMPTY_TRACE, timed=False):
        library, rtol = self.build(self.function, trace), self.baseline.rtol
        return self.device.measure(1, TrialRequest(library, 60, Tolerance(rtol=rtol), timed=timed))

    def build(self, function, trace=EMPTY_TRACE):
        return build.build_candidate(request_for(function, trace, hardware=self.hardware))

    def build_model(self, parsed, choices=None, **kept):
        """With a random schedule for each kernel. Returns the folder of its files."""
        choice = onnx_models.choice_of(parsed, choices or [0] * len(parsed.model.plan.sites))
        scheduled = {
            function.name: request_for(function, trace, hardware=self.hardware)
            for function in parsed.functions
            for trace in random_traces(function, 1, self.hardware, **kept)
        }
        cuda = CudaBuild("nvrtc", self.hardware.gpu.shared_bytes)
        ranged = {
            name: on_gpu.schedule_ranged(replace(guess, hardware=self.hardware))
            for name, guess in onnx_models.ranged_guesses(parsed).items()
        }
        target = self.hardware.target
        assembly.build_model(ModelBuild(choice, target, {}, scheduled, cuda=cuda, ranged=ranged))
        return choice.weights.parent

    def python(self, source, *arguments):
        """Runs a program that sees the GPU. Returns what it printed."""
        command = [sys.executable, "-c", source, *map(str, arguments)]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout
