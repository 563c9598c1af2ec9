"""Modules, scripts and kernels for tests."""

import os
import textwrap

import numpy as np
import pytest
import tvm

from tunefleet.compiler import targets, traces
from tunefleet.compiler.workloads import parse_workload
from tunefleet.core import catalog
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, Hardware
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.steps import ParseRequest

HARDWARE = targets.describe_cpu(tuple(sorted(os.sched_getaffinity(0))))
ZEN_4 = Hardware(
    model="amd-epyc-znver4",
    architecture="x86_64",
    target={"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4", "num-cores": 2},
    cores=2,
    vector_bits=512,
    vector_registers=32,
    l1_bytes=32 << 10,
    l2_bytes=1 << 20,
    features=(BFLOAT16_DOT, BYTE_DOT),
)

needs_bfloat16 = pytest.mark.skipif(
    BFLOAT16_DOT not in HARDWARE.features, reason="this CPU cannot run vdpbf16ps"
)

SMALL_OPERATORS = {
    "matmul": "matmul:m=33,n=50,k=70",
    "dense": "dense:m=8,n=48,k=64,bias=true,relu=true",
    "batch_matmul": "batch_matmul:b=3,m=16,n=32,k=24,transpose_b=true",
    "conv2d": "conv2d:h=9,w=8,ci=8,co=32,kh=3,kw=3,padding=1,bias=true,layout=NCHW",
    "depthwise_conv2d": "depthwise_conv2d:h=10,w=10,c=32,kh=3,kw=3,padding=1,stride=2",
    "softmax": "softmax:m=12,n=100",
    "layer_norm": "layer_norm:m=8,n=96",
    "rms_norm": "rms_norm:m=6,n=131",
    "embedding": "embedding:n=16,vocab=50,dim=40",
}
assert SMALL_OPERATORS.keys() == catalog.OPERATORS.keys()


def parse(samples=None, **workload):
    return parse_workload(ParseRequest(WorkloadSpec(**workload), "test.py", samples)).functions


def parse_operator(text):
    (function,) = parse(**read_operator(text))
    return function


def module_of(function):
    return tvm.ir.load_json(function.module_json)


def trace_of(function, write):
    """The JSON trace of what `write(schedule)` does."""
    schedule = tvm.s_tir.Schedule(module_of(function))
    write(schedule)
    return traces.encode(schedule.trace)


def script(parameters, body, name="main"):
    indented = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return f"@T.prim_func(s_tir=True)\ndef {name}({parameters}):\n{indented}\n"


def elementwise(statement, size=4096, dtype="float32", name="main"):
    """A script that runs one statement over A[i] and C[i]."""
    buffer = f'T.Buffer(({size},), "{dtype}")'
    body = f"""
        for x in range({size}):
            with T.sblock("update"):
                i = T.axis.spatial({size}, x)
                {statement}
    """
    return script(f"A: {buffer}, C: {buffer}", body, name)


def plain_matmul(m, n, k, dtype="float32", block="product"):
    """It sums in its own type, unlike the catalog's."""
    shapes = {"A": (m, k), "B": (k, n), "C": (m, n)}
    body = f"""
        for x, y, z in T.grid({m}, {n}, {k}):
            with T.sblock("{block}"):
                i, j, r = T.axis.remap("SSR", [x, y, z])
                with T.init():
                    C[i, j] = T.{dtype}(0)
                C[i, j] += A[i, r] * B[r, j]
    """
    return script(", ".join(f'{n}: T.Buffer({s}, "{dtype}")' for n, s in shapes.items()), body)


def run(kernel, *arrays):
    """Returns the last argument after the call."""
    tensors = [tvm.runtime.tensor(np.ascontiguousarray(array)) for array in arrays]
    kernel["main"](*tensors)
    return tensors[-1].numpy()


def load(path):
    return tvm.runtime.load_module(str(path))
