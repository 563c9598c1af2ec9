"""Real proposals, so that simulated rows and messages have their true size."""

import tvm

from benchmarks import suite
from benchmarks.scale.simulated import HARDWARE
from tunefleet.compiler.operators import build_operator
from tunefleet.search.messages import Proposal, SearchRequest
from tunefleet.search.strategy import propose


def proposals_for(operator: str, count: int) -> list[Proposal]:
    module = tvm.IRModule({"main": build_operator(suite.call_of(operator))})
    return propose(SearchRequest(tvm.ir.save_json(module), HARDWARE, count, seed=0))
