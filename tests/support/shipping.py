"""A small text model, and the example that runs one from C."""

import subprocess

import numpy as np

import tunefleet_runtime
from tests.support import onnx_models
from tests.support.program import EXAMPLES

TOKENS = 50


def text_model(seed=0):
    """Its two inputs are alike in shape and type, so only their names tell them apart."""
    made = onnx_models.model(
        "(int64[1,48] ids, int64[1,48] mask) => (float[1,48,96] states, float[1,96] pooled)",
        """
        embedded = Gather (table, ids)
        product = MatMul (embedded, w)
        states = Tanh (product)
        weights = Cast <to = 1> (mask)
        sums = MatMul (weights, states)
        pooled = Reshape (sums, shape)
        """,
        seed=seed,
        table=(TOKENS, 128),
        w=(128, 96),
        shape=np.array([1, 96]),
    )
    made.metadata_props.add(key="labels", value='ß "\\ ??/ */\n')
    made.model_version = 3
    return made


def text_inputs(seed=0):
    rng = np.random.default_rng(seed)
    return {"mask": rng.integers(0, 2, (1, 48)), "ids": rng.integers(0, TOKENS, (1, 48))}


def compile_example(folder, *compiler):
    flags = ["-Wall", "-Wextra", "-Werror", "-I", tunefleet_runtime.get_include()]
    program = folder / "run_model"
    subprocess.run([*compiler, *flags, EXAMPLES / "run_model.c", "-ldl", "-o", program], check=True)
    return program


def run_example(command, export, inputs, folder):
    for name, array in inputs.items():
        array.tofile(folder / name)
    arguments = [*command, export, *(f"{name}={folder / name}" for name in inputs)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120)


def assert_printed(done, source, inputs):
    assert done.returncode == 0, done.stderr
    expected = onnx_models.unoptimised(source).run(None, inputs)
    for line, output in zip(done.stdout.splitlines(), expected, strict=True):
        printed = list(map(float, line.partition(":")[2].split()))
        np.testing.assert_allclose(printed, output.reshape(-1)[:8], atol=1e-5)
