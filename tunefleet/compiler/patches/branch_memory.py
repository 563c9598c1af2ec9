"""Keeps each side of a branch in memory of its own.

Upstream, the plan for a model's memory lets the second side reuse what only the first allocates,
and the run then crashes. So a model with a branch goes without that plan.
"""

import tvm
from tvm import relax

from tunefleet.compiler.ir import find_all


def unsafe_passes(module: tvm.IRModule) -> list[str]:
    return ["StaticPlanBlockMemory"] if find_all(module["main"], relax.If) else []
