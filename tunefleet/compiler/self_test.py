"""Does with TVM what a trial does. It is a process of its own, as a broken install may crash."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm

from tunefleet.compiler.operators import build_operator
from tunefleet.core import catalog

_SIZE = 8


def main(linker: str | None = None) -> None:
    call = catalog.resolve("matmul", dict.fromkeys("mnk", _SIZE), None)
    module = tvm.ir.load_json(tvm.ir.save_json(tvm.IRModule({"main": build_operator(call)})))
    library = tvm.tirx.build(module, target="llvm")
    if linker is not None:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "kernel.so"))
            library.export_library(path, cc=linker)
            library = tvm.runtime.load_module(path)
    tensors = [tvm.runtime.tensor(np.ones((_SIZE, _SIZE), "float32")) for _ in range(3)]
    library["main"](*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), _SIZE)


if __name__ == "__main__":
    main(*sys.argv[1:])
