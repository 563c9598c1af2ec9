"""Builds every candidate with functions of your own, as stock's LocalBuilder would."""

import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import te, tirx
from tvm.runtime import Module

import tunefleet

SLOPE = 0.125


def register() -> None:
    """An operation that stock TVM lacks, and a build function that goes by a name."""
    tvm.ir.register_op_attr("tirx.leaky", "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(
        "tirx.leaky", "llvm.FLowerIntrinsic", lambda call: te.max(x := call.args[0], x * SLOPE)
    )

    @tvm.register_global_func("example.build")
    def build(module: tvm.IRModule, target: tvm.target.Target, _params: None) -> Module:
        with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
            return tirx.build(module, target=target)


def export(module: Module) -> str:
    path = str(Path(tempfile.mkdtemp(), "kernel.so"))
    module.export_library(path, options=["-Wl,--strip-all"])
    return path


register()
x = te.placeholder((256, 512), name="X")
y = te.compute(x.shape, lambda i, j: tirx.call_intrin("float32", "tirx.leaky", x[i, j]), "leaky")
plugin = tunefleet.Plugin(initializer=register, f_build="example.build", f_export=export)

with tunefleet.Client() as client:
    kernel = client.tune([x, y], plugins=[plugin], trials=4).module()["main"]

values = np.random.default_rng(0).normal(size=(256, 512)).astype("float32")
tensors = [tvm.runtime.tensor(values), tvm.runtime.empty(values.shape)]
kernel(*tensors)
np.testing.assert_allclose(tensors[1].numpy(), np.maximum(values, values * SLOPE))
print("the custom operation matches NumPy")
