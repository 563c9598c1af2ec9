"""Compiles a Relax module from the cluster's records, whichever job found them."""

import numpy as np
import tvm
from tvm import relax

import tunefleet

builder = relax.BlockBuilder()
x, w = (relax.Var(n, relax.TensorType(s)) for n, s in (("x", (24, 88)), ("w", (88, 48))))
with builder.function("main", [x, w]):
    with builder.dataflow():
        result = builder.emit_output(relax.op.nn.relu(relax.op.matmul(x, w)))
    builder.emit_func_output(result)
module = relax.get_pipeline("zero")(builder.get())

with tunefleet.Client() as client:
    job = client.tune(module, trials=4)

    target = tvm.target.Target(job.status().tasks[0].target)
    with target, tunefleet.Database(client):
        tuned = relax.transform.MetaScheduleApplyDatabase()(module)

scheduled = [name for name, f in tuned.functions_items() if "tirx.is_scheduled" in f.attrs]
print(f"scheduled from the cluster: {', '.join(name.name_hint for name in scheduled)}")
a, b = (np.random.rand(*shape).astype("float32") for shape in ((24, 88), (88, 48)))
machine = relax.VirtualMachine(tvm.compile(tuned, target), tvm.cpu())
actual = machine["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(b)).numpy()
np.testing.assert_allclose(actual, a @ b, rtol=1e-4)
print("matches NumPy")
