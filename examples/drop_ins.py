"""A stock tuning script, moved to the cluster by one import."""

import tempfile

import numpy as np
import tvm
from tvm import relax, te
from tvm.s_tir.meta_schedule.relax_integration import compile_relax
from tvm.s_tir.meta_schedule.tir_integration import compile_tir

from tunefleet import tune_relax, tune_tir  # in place of tvm.s_tir.meta_schedule's

target = tvm.target.Target({"kind": "llvm", "num-cores": 2})

x = te.placeholder((200, 300), name="X")
r = te.reduce_axis((0, 300), "r")
function = te.create_prim_func([x, te.compute((200,), lambda i: te.sum(x[i, r] * x[i, r], r))])
with tempfile.TemporaryDirectory() as work_dir:
    database = tune_tir(function, target, work_dir, max_trials_global=6, num_trials_per_iter=2)
    print(f"tune_tir: {len(compile_tir(database, function, target).trace.insts)} instructions")

builder = relax.BlockBuilder()
image, weights = (relax.Var(n, relax.TensorType(s)) for n, s in (("x", (8, 72)), ("w", (72, 40))))
with builder.function("main", [image, weights]):
    with builder.dataflow():
        scores = builder.emit(relax.op.nn.relu(relax.op.matmul(image, weights)))
        result = builder.emit_output(relax.op.nn.softmax(scores))
    builder.emit_func_output(result)
module = relax.get_pipeline("zero")(builder.get())
with tempfile.TemporaryDirectory() as work_dir:
    database = tune_relax(module, {}, target, work_dir, 100, max_trials_per_task=3)
    machine = relax.VirtualMachine(compile_relax(database, module, target, {}), tvm.cpu())

a, b = (np.random.rand(*shape).astype("float32") for shape in ((8, 72), (72, 40)))
expected = np.exp(a @ b) / np.exp(a @ b).sum(axis=1, keepdims=True)
actual = machine["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(b)).numpy()
np.testing.assert_allclose(actual, expected, rtol=1e-3)
print("tune_relax: matches NumPy")
