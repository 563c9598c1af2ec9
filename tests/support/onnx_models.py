"""Small ONNX models, written as text, and the ways to run them."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import tvm

from tests.support.kernels import HARDWARE
from tunefleet.compiler.objects import compile_kernel
from tunefleet.core import isas
from tunefleet.core.model_program import Program
from tunefleet.models import assembly
from tunefleet.models.parsing import parse_model
from tunefleet.protocol import steps
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.ranged.objects import compile_ranged
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose
from tunefleet_runtime import Session
from tunefleet_workers.measure.messages import ModelCheck
from tunefleet_workers.measure.model_check import check
from tunefleet_workers.measure.model_check.whole import arrays_of

_FATAL_ONLY = 4


def model(signature, body, opset=17, seed=0, **weights):
    """A weight is an array, or the shape of a random one. A variance's name starts with `var`."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "custom" : 1, "com.microsoft" : 1]>'
    made = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    rng = np.random.default_rng(seed)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.normal(0, math.prod(value[1:]) ** -0.5, value).astype("float32")
            value = np.abs(value) + 0.5 if name.startswith("var") else value
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return made


def two_convolutions(size=12, seed=0, window=3):
    """By default, every implementation of a convolution is plausible for both."""
    pads = [window // 2] * 4
    return model(
        f"(float[1,16,{size},{size}] x) => (float[1,24,{size},{size}] y)",
        f"""
        a = Conv <pads = {pads}> (x, w0, b0)
        r = Relu (a)
        y = Conv <pads = {pads}> (r, w1)
        """,
        seed=seed,
        w0=(32, 16, window, window),
        b0=(32,),
        w1=(24, 32, window, window),
    )


_SCRATCH = tempfile.TemporaryDirectory(prefix="tunefleet-models-")


@dataclass(frozen=True)
class Read(steps.Parsed):
    files: steps.OnnxFiles = None


def parse(
    source,
    *samples,
    precision="model",
    features=None,
    max_error=None,
    for_cpu=True,
    has_only_avx2=False,
    **workload,
):
    """A model, its bytes, or its files. Without features, it is for this machine."""
    if features is None:
        features, has_only_avx2 = HARDWARE.features, isas.has_only_avx2(HARDWARE)
    if not isinstance(source, steps.OnnxFiles):
        path = Path(tempfile.mkdtemp(dir=_SCRATCH.name), "model.onnx")
        path.write_bytes(source if isinstance(source, bytes) else source.SerializeToString())
        source = steps.OnnxFiles(path)
    spec, weights = (
        WorkloadSpec(onnx="upload", **workload),
        source.model.with_name("source.weights"),
    )
    request = steps.ModelRequest(
        spec, "test.onnx", list(samples), source, weights, precision, for_cpu, features, max_error
    )
    parsed = parse_model(replace(request, has_only_avx2=has_only_avx2))
    return Read(**vars(parsed), files=source)


def samples_of(parsed):
    return check.samples_of(parsed.model.inputs, [a.name for a in parsed.model.arguments])


def inputs_of(parsed):
    return samples_of(parsed)[0]


def choice_of(parsed, choices):
    """In a folder of its own, with the model's files."""
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    for file in (
        parsed.files.model.with_name("source.weights"),
        parsed.files.model,
        *parsed.files.external.values(),
    ):
        (folder / file.name).hardlink_to(file)
    model = parsed.model
    return steps.ModelChoice(
        model.module_json, model.plan, tuple(choices), folder / "source.weights"
    )


def first_guess(function):
    request = SearchRequest(function.module_json, HARDWARE, 1, 0, constants=function.constants)
    (proposal,) = propose(request)
    return steps.BuildRequest(
        function.module_json, HARDWARE.target, proposal.trace, function.constants
    )


def program_of(parsed):
    return Program.read(parsed.model.module_json)


def first_guesses(parsed):
    """For the kernels that the search has a schedule for."""
    guesses, functions = {}, program_of(parsed).functions
    for function in (each for each in parsed.functions if each.name in functions):
        request = SearchRequest(function.module_json, HARDWARE, 1, 0, constants=function.constants)
        for proposal in propose(request):
            guesses[function.name] = steps.BuildRequest(
                function.module_json, HARDWARE.target, proposal.trace, function.constants
            )
    return guesses | ranged_guesses(parsed)


def ranged_guesses(parsed):
    guesses = {}
    for name, function in program_of(parsed).functions.items():
        if (tuned := tuple(map(steps.TunedSize, function.tasks.values()))) or function.writer:
            guesses[name] = steps.RangedBuild(
                function.module_json,
                HARDWARE,
                function.ranges,
                tuned,
                function.constants,
                function.writer,
            )
    return guesses


def build(parsed, choices=None, kernels=None, for_stock=False, linker=None):
    """Returns the folder of its files."""
    choice = choice_of(parsed, choices or [0] * len(parsed.model.plan.sites))
    compiled = {
        name: (compile_ranged if isinstance(request, steps.RangedBuild) else compile_kernel)(
            request
        )
        for name, request in (kernels or {}).items()
    }
    assembly.build_model(
        steps.ModelBuild(choice, HARDWARE.target, compiled, linker=linker, for_stock=for_stock)
    )
    return choice.weights.parent


def check_request(parsed, folder, rtol=None, choices=None):
    external = {name: folder / path.name for name, path in parsed.files.external.items()}
    files = steps.OnnxFiles(folder / parsed.files.model.name, external)
    model = parsed.model
    rounded = model.plan.rounded_products(choices or [0] * len(model.plan.sites))
    return ModelCheck(
        files,
        tuple(model.arguments),
        model.inputs,
        rtol,
        0,
        60,
        0,
        rounded=rounded,
        limit=model.plan.limit,
    )


def checked(parsed, folder, rtol=None, choices=None):
    """The job's own check, without its timing."""
    with mock.patch.object(check.timing, "time_both", lambda *_: check.timing.Timings(1)):
        return check.check_model(check_request(parsed, folder, rtol, choices))


def runner_for(folder):
    """A function from the model's inputs, in order, to the list of its outputs."""
    session = Session(folder)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: arrays_of(session.run(None, dict(zip(names, inputs, strict=True))))


def in_stock_tvm(folder):
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(folder / "model.so")), tvm.cpu())
    return lambda *inputs: arrays_of(main["main"](*map(tvm.runtime.tensor, inputs)))


def assert_matches_onnxruntime(folder, source, inputs):
    """In its session, and in stock TVM, whichever it has the files for."""
    expected = onnxruntime.InferenceSession(source.SerializeToString()).run(None, inputs)
    loaders = {"model_session.so": runner_for, "model.so": in_stock_tvm}
    present = [load for name, load in loaders.items() if (folder / name).exists()]
    assert present
    for load in present:
        for ours, theirs in zip(load(folder)(*inputs.values()), expected, strict=True):
            assert np.ptp(theirs) > 0
            scale = np.abs(theirs).max() * (1e-2 if theirs.dtype == "float16" else 5e-5)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=scale, strict=True)


def unoptimised(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    return onnxruntime.InferenceSession(source.SerializeToString(), options)


def compiled(source, scheduled=False):
    """A function from the model's inputs to the list of its outputs."""
    parsed = parse(source)
    return runner_for(build(parsed, kernels=first_guesses(parsed) if scheduled else None))
