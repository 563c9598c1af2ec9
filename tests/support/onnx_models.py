"""Small ONNX models, written as text, and the ways to run them."""

import math

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import tvm

from tests.support.kernels import HARDWARE
from tunefleet.core import tensors
from tunefleet.models import assembly
from tunefleet.models.parsing import parse_model
from tunefleet.protocol import steps
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.search.messages import SearchRequest
from tunefleet.search.strategy import propose
from tunefleet_workers.measure.runner.model_check import arrays_of
from tunefleet_workers.measure.runner.timing import load_library

_FATAL_ONLY = 4


def model(signature, body, opset=17, seed=0, **weights):
    """A weight is an array, or the shape of a random one. A variance's name starts with `var`."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "custom" : 1]>'
    made = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    rng = np.random.default_rng(seed)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.normal(0, math.prod(value[1:]) ** -0.5, value).astype("float32")
            value = np.abs(value) + 0.5 if name.startswith("var") else value
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return made


def two_convolutions(size=12, seed=0):
    """Every implementation of a convolution is plausible for both."""
    return model(
        f"(float[1,16,{size},{size}] x) => (float[1,24,{size},{size}] y)",
        """
        a = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
        r = Relu (a)
        y = Conv <pads = [1, 1, 1, 1]> (r, w1)
        """,
        seed=seed,
        w0=(32, 16, 3, 3),
        b0=(32,),
        w1=(24, 32, 3, 3),
    )


def parse(source, samples=None, **workload):
    content = source if isinstance(source, bytes) else source.SerializeToString()
    spec = WorkloadSpec(onnx="upload", **workload)
    return parse_model(steps.ModelRequest(spec, "test.onnx", samples, content))


def inputs_of(parsed):
    arrays = tensors.read_samples(parsed.model.inputs, "inputs").values()
    return dict(zip((a.name for a in parsed.model.arguments), arrays, strict=True))


def choice_of(parsed, choices):
    return steps.ModelChoice(parsed.model.module_json, parsed.model.plan, tuple(choices))


def first_guess(function):
    request = SearchRequest(function.module_json, HARDWARE, 1, 0, constants=function.constants)
    (proposal,) = propose(request)
    return steps.BuildRequest(
        function.module_json, HARDWARE.target, proposal.trace, function.constants
    )


def first_guesses(parsed):
    """For the kernels that the search has a schedule for."""
    guesses = {}
    for function in parsed.functions:
        request = SearchRequest(function.module_json, HARDWARE, 1, 0, constants=function.constants)
        for proposal in propose(request):
            guesses[function.name] = steps.BuildRequest(
                function.module_json, HARDWARE.target, proposal.trace, function.constants
            )
    return guesses


def build(parsed, choices, kernels=None):
    request = steps.ModelBuild(choice_of(parsed, choices), kernels or {}, HARDWARE.target)
    return load_library(assembly.build_model(request))


def assert_matches_onnxruntime(library, source, inputs):
    expected = onnxruntime.InferenceSession(source.SerializeToString()).run(None, inputs)
    main = tvm.relax.VirtualMachine(library, tvm.cpu())["main"]
    result = main(*map(tvm.runtime.tensor, inputs.values()))
    for ours, theirs in zip(result if len(expected) > 1 else [result], expected, strict=True):
        assert np.ptp(theirs) > 0
        scale = np.abs(theirs).max() * (1e-2 if theirs.dtype == "float16" else 5e-5)
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=scale, strict=True)


def unoptimised(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    return onnxruntime.InferenceSession(source.SerializeToString(), options)


def compiled(source, scheduled=False):
    """A function from the model's inputs to the list of its outputs."""
    parsed = parse(source)
    schedules = first_guesses(parsed) if scheduled else None
    library = build(parsed, [0] * len(parsed.model.plan.sites), schedules)
    main = tvm.relax.VirtualMachine(library, tvm.cpu())["main"]
    return lambda *inputs: arrays_of(main(*map(tvm.runtime.tensor, inputs)))
