"""How many bits of an integer input are exercised, and how they are drawn."""

import numpy as np
import pytest

from tests.support import kernels
from tunefleet.compiler.integer_widths import widest_inputs
from tunefleet.core import dtypes, tensors
from tunefleet.core.conditions import Conditions
from tunefleet.core.signatures import Argument
from tunefleet.protocol.steps import IntegersRequest


def widths(source, **conditions):
    (function,) = kernels.parse(tvmscript=source)
    request = IntegersRequest([function.module_json], function.signature, Conditions(**conditions))
    return widest_inputs(request)


def over(statement, given, result=None):
    parameters = f'A: T.Buffer((64,), "{given}"), C: T.Buffer((64,), "{result or given}")'
    return kernels.script(parameters, f"for i in range(64):\n    {statement}")


@pytest.mark.parametrize(
    ("statement", "given", "result", "bits"),
    [
        ("C[i] = (A[i // 8] >> T.uint32(i % 8 * 4)) & T.uint32(15)", "uint32", None, 32),
        ("C[i] = (A[i] << 28) >> 28", "int32", None, 32),
        ("C[i] = A[i] ^ (A[i] >> T.int64(33))", "int64", None, 64),
        ("C[i] = A[i] * T.uint32(2654435761)", "uint32", None, 32),
        ('C[i] = T.Cast("uint8", A[i])', "uint16", "uint8", 16),
        ('C[i] = T.Cast("float32", A[i])', "int32", "float32", 32),
        ('C[i] = T.Cast("float16", A[i])', "int32", "float16", 16),
        ("C[i] = A[i] + 1", "int32", None, 31),
        ("C[i] = A[i] * A[i]", "int32", None, 16),
        ('C[i] = T.Cast("int16", A[i] * 4)', "int32", "int16", 14),
        (
            'C[i] = T.reinterpret("float32", T.Cast("uint32", A[i]) << T.uint32(16))',
            "uint16",
            "float32",
            14,
        ),
        ("C[i] = A[A[i] & 63]", "int32", None, 32),
        ("C[i] = A[A[i] // 2]", "uint32", None, 0),
        ("C[i] = 1 << A[i]", "int32", None, 0),
        ("for k in range(A[i]): C[i] = k", "int32", None, 0),
        ("while C[i] < A[i]: C[i] = C[i] + 1", "int32", None, 0),
    ],
)
def test_an_input_gets_the_bits_that_its_function_can_hold(statement, given, result, bits):
    assert widths(over(statement, given, result))[0] == bits


def test_a_sums_factors_share_the_room_that_its_length_leaves():
    a, b, _ = widths(kernels.plain_matmul(8, 8, 1024, "int32"))
    assert abs(a - b) <= 1
    assert 2**29 <= 1024 * 2 ** (a - 1) * 2 ** (b - 1) < 2**31


def test_a_users_range_is_kept():
    assert widths(over("C[i] = A[i]", "int32"), ranges={0: (0, 5)}) == [0, 0]


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_every_bit_is_drawn_both_ways_and_none_beyond(dtype):
    argument, limits = Argument(name="A", shape=(512,), dtype=dtype, role="input"), np.iinfo(dtype)
    bits = np.unpackbits(tensors.random_bits(argument, 0, limits.bits, False).view("uint8"))
    assert (abs(bits.reshape(512, -1).mean(axis=0) - 0.5) < 0.25).all()
    narrow = tensors.random_bits(argument, 0, 6, False)
    assert (narrow.min(), narrow.max()) == ((-32, 31) if limits.min else (0, 63))
    assert tensors.random_bits(argument, 0, limits.bits, True).min() == 1


@pytest.mark.parametrize(
    ("loop", "count"), [("range(4)", 256), ("range(A[i])", 0), ("range(i)", 0)]
)
def test_operations_are_not_counted_in_a_loop_of_varying_length(loop, count):
    source = over(f"for k in {loop}: C[i] += T.float32(1)", "int32", "float32")
    assert kernels.parse(tvmscript=source)[0].signature.flop_count == count
