"""Scaled attention scores for any sequence length.

tunefleet tune examples/attention_scores.py --dim seq=64,128 --seconds 30
"""

from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def attention_scores(q: T.handle, k: T.handle, scores: T.handle):
    seq = T.int32()
    Q = T.match_buffer(q, (12, seq, 64), "float32")
    K = T.match_buffer(k, (12, seq, 64), "float32")
    Scores = T.match_buffer(scores, (12, seq, seq), "float32")
    Dots = T.sblock_alloc_buffer((12, seq, seq), "float32")
    for head, row, column, depth in T.grid(12, seq, seq, 64):
        with T.sblock("dot"):
            h, i, j, d = T.axis.remap("SSSR", [head, row, column, depth])
            with T.init():
                Dots[h, i, j] = T.float32(0)
            Dots[h, i, j] += Q[h, i, d] * K[h, j, d]
    for head, row, column in T.grid(12, seq, seq):
        with T.sblock("scale"):
            h, i, j = T.axis.remap("SSS", [head, row, column])
            Scores[h, i, j] = Dots[h, i, j] * T.float32(0.125)
