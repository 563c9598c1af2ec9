"""The operators that the benchmark tunes. Both tuners get them as the same TVMScript file."""

from pathlib import Path

from tunefleet.compiler.operators import build_operator
from tunefleet.core import catalog
from tunefleet.formats.job_files import read_operator

OPERATORS = {
    "matmul": "matmul:m=512,n=512,k=512",
    "skinny_matmul": "matmul:m=16,n=3072,k=768",
    "batch_matmul": "batch_matmul:b=12,m=128,n=128,k=64,transpose_b=true",
    "conv_3x3": "conv2d:h=14,w=14,ci=256,co=256,kh=3,kw=3,padding=1",
    "conv_7x7": "conv2d:h=224,w=224,ci=3,co=64,kh=7,kw=7,stride=2,padding=3",
    "depthwise": "depthwise_conv2d:h=56,w=56,c=128,kh=3,kw=3,padding=1",
    "softmax": "softmax:m=1536,n=128",
    "odd_matmul": "matmul:m=197,n=517,k=333",
    "odd_conv": "conv2d:h=29,w=29,ci=37,co=53,kh=3,kw=3,padding=1",
}
WITH_LEAN_STOCK = ("matmul", "conv_3x3")

NEIGHBOURS = {
    "matmul": "matmul:m=384,n=640,k=576",
    "conv_7x7": "conv2d:h=192,w=192,ci=3,co=96,kh=7,kw=7,stride=2,padding=3",
    "depthwise": "depthwise_conv2d:h=48,w=48,c=192,kh=3,kw=3,padding=1",
}
"""New shapes, tuned once from nothing and once beside the operator of the same name."""


def call_of(text: str) -> catalog.OperatorCall:
    workload = read_operator(text)
    return catalog.resolve(workload["op"], workload["params"], workload["dtype"])


def write_script(text: str, path: Path) -> Path:
    path.write_text(build_operator(call_of(text)).script())
    return path
