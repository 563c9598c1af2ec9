"""Upstream behaviour that `tunefleet.compiler.patches` works around.

When one of these fails after an upgrade of TVM, its patch can probably go.
"""

import inspect
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax, s_tir, te

from tests.support import gpus, kernels
from tunefleet.compiler import patches, traces
from tunefleet.compiler.patches.cuda_source import without_unused_traits
from tunefleet.compiler.patches.tensor_json import LargeConstants
from tunefleet.search.cpu.dot_products import BYTES_AT_ONCE, DOT_LANES

pytestmark = pytest.mark.slow

UNPATCHED = """
import inspect, tvm
print(inspect.isfunction(tvm.s_tir.Schedule.split.__wrapped__))
tvm.register_global_func("dtype.get_custom_type_code", lambda name: 129)
tvm.register_global_func("dtype.get_custom_type_name", lambda code: "wide")
saved = tvm.ir.save_json(tvm.tirx.Var("x", "custom[wide]64"))
print(tvm.ir.load_json(saved).ty.dtype.bits)
"""


def test_every_patch_says_what_it_works_around():
    for path in Path(patches.__file__).parent.glob("[a-z]*.py"):
        assert "\nUpstream, " in path.read_text().split('"""')[1], path.name


def test_schedules_check_types_in_python_and_custom_types_lose_their_width():
    assert subprocess.check_output([sys.executable, "-c", UNPATCHED]).split() == [b"True", b"32"]


def test_a_traces_own_json_is_not_plain():
    schedule = s_tir.Schedule(kernels.module_of(kernels.parse_operator("matmul:m=4,n=4,k=4")))
    schedule.sample_perfect_tile(schedule.get_loops(schedule.get_sblock("C"))[0], 2)
    schedule.sample_categorical([1, 2], [0.5, 0.5])

    with pytest.raises(TypeError, match="IntImm"):
        json.dumps(schedule.trace.as_json())


def test_a_tune_context_imports_every_intrinsic():
    from tvm.s_tir.meta_schedule import tune_context

    package = Path(s_tir.__file__).with_name("tensor_intrin") / "__init__.py"
    assert "tensor_intrin" in inspect.getsource(tune_context)
    assert "cuda" in package.read_text()


def test_a_vectorised_exponential_calls_the_c_library():
    x = te.placeholder((8,), name="X")
    schedule = s_tir.Schedule(
        te.create_prim_func([x, te.compute((8,), lambda i: te.exp(x[i]), "Y")])
    )
    schedule.vectorize(*schedule.get_loops(schedule.get_sblock("Y")))

    assert "expf" in tvm.tirx.build(schedule.mod, kernels.HARDWARE.target).inspect_source("asm")


def test_stocks_vnni_intrinsic_does_not_compile():
    traces.load_intrinsic("dot_16x4_vnni")
    function = kernels.parse_operator(f"dense:m=1,n={DOT_LANES},k={BYTES_AT_ONCE},dtype=uint8")
    schedule = s_tir.Schedule(kernels.module_of(function))
    block = schedule.get_sblock("Y")
    _, lanes, _ = schedule.get_loops(block)
    schedule.decompose_reduction(block, lanes)
    schedule.tensorize(lanes, "dot_16x4_vnni")
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake"}

    with pytest.raises(Exception, match="vpdpbusd"):
        tvm.tirx.build(schedule.mod, target)


def test_stock_has_no_bfloat16_intrinsic_for_cpus():
    folder = Path(s_tir.__file__).with_name("tensor_intrin")

    assert not re.search("bf16|bfloat", (folder / "x86.py").read_text())


def test_cuda_source_includes_traits_that_it_does_not_use():
    function = kernels.parse_operator("softmax:m=4,n=32")
    source = gpus.source_of(function, gpus.random_traces(function, 1)[0])

    assert without_unused_traits(source) != source


def test_large_constants_are_saved_as_tvm_would_save_them():
    # Among so many random marks, every character of base64 occurs.
    arrays = [np.arange(n, dtype=("float32", "int8")[n % 2]) for n in range(100)]
    large, file = LargeConstants(), io.BytesIO()

    large.save_json(relax.Tuple([large.stand_in(relax.const(x)) for x in arrays]), file)

    loaded = tvm.ir.load_json(file.getvalue().decode())
    for constant, array in zip(loaded.fields, arrays, strict=True):
        np.testing.assert_array_equal(constant.value.numpy(), array, strict=True)
