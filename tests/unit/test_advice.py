"""What is said of a script that cannot be tuned as it is written, and that the remedy works."""

import pytest

from tests.support import kernels
from tunefleet.compiler import advice
from tunefleet.errors import BadInput

BUFFERS = 'A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")'
WITH_A_VARIABLE = """
    for x, y in T.grid(8, 8):
        with T.sblock("square"):
            i, j = T.axis.remap("SS", [x, y])
            half: T.float32 = A[i, j] / 2
            C[i, j] = half * half
"""
IN_ONE_BLOCK = """
    with T.sblock("whole"):
        for i, j in T.grid(8, 8):
            C[i, j] = A[i, j]
"""


def test_a_variable_in_a_block_is_named_with_its_line_and_a_form_that_parses():
    script = kernels.script(BUFFERS, WITH_A_VARIABLE)

    with pytest.raises(BadInput, match=r"line 6: .*`half: T\.let\[T\.float32\] = …`"):
        kernels.parse(tvmscript=script)
    assert kernels.parse(tvmscript=script.replace(": T.float32 =", ": T.let[T.float32] ="))


def test_only_loops_that_no_schedule_reaches_are_pointed_out():
    def said_of(script):
        (function,) = kernels.parse(tvmscript=script)
        return advice.on_unreachable_loops(kernels.module_of(function)["main"], "main", script)

    assert "line 4" in (said := said_of(kernels.script(BUFFERS, IN_ONE_BLOCK)))
    assert "inside 'whole'" in said
    assert said_of(kernels.elementwise("C[i] = A[i]")) is None
