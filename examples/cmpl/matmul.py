"""A matmul over the type that plugin.py declares.

tunefleet tune examples/cmpl/matmul.py --plugin examples/cmpl/plugin.py --trials 16
"""

from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def complex_matmul(
    A: T.Buffer((64, 96), "custom[cmpl]64"),
    B: T.Buffer((96, 80), "custom[cmpl]64"),
    C: T.Buffer((64, 80), "custom[cmpl]64"),
) -> None:
    for row, column, step in T.grid(64, 80, 96):
        with T.sblock("C"):
            i, j, k = T.axis.remap("SSR", [row, column, step])
            with T.init():
                C[i, j] = T.Cast("custom[cmpl]64", T.float32(0))
            C[i, j] = C[i, j] + A[i, k] * B[k, j]
