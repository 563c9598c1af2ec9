"""Versions of `C = A + 1` that go wrong in each way that a device must notice."""

import textwrap

_SIZE = 64
_OUTLINE = f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer(({_SIZE},), "float32"), C: T.Buffer(({_SIZE},), "float32")):
    for x in {{threads}}:
        with T.sblock("C"):
            i = T.axis.spatial({_SIZE}, x)
{{body}}
"""
# Each step needs the one before, so that no compiler can shorten the chain.
_CONVERGING = """
C[i] = T.float32(0)
for a, b in T.grid({}, {}):
    C[i] = (C[i] + A[i] + T.float32(1)) * T.float32(0.5)
"""
_BODIES = {
    "right": "C[i] = A[i] + T.float32(1)",
    "slow": _CONVERGING.format(512, 512),
    "wrong": "C[i] = A[i] + T.Select(i == 7, T.float32(1.01), T.float32(1))",
    "unwritten": "if i != 7:\n    C[i] = A[i] + T.float32(1)",
    "overwriting": "C[i] = A[i] + T.float32(1)\nA[i] = T.float32(0)",
    "faulting": "C[T.int64(i) + T.int64(1 << 44)] = A[i]",
    "hanging": _CONVERGING.format(1 << 30, 1 << 30),
}


def scripts(on_gpu: bool) -> dict[str, str]:
    threads = f'T.thread_binding({_SIZE}, thread="threadIdx.x")' if on_gpu else f"range({_SIZE})"
    return {
        name: _OUTLINE.format(threads=threads, body=textwrap.indent(body.strip(), " " * 12))
        for name, body in _BODIES.items()
    }
