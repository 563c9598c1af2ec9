"""Real proposals, so that simulated rows and messages have their true size."""

import tvm

from benchmarks import cases
from benchmarks.scale.simulated import HARDWARE
from tunefleet.search.messages import Proposal, SearchRequest
from tunefleet.search.proposals import propose


def proposals_for(operator: str, count: int) -> list[Proposal]:
    module = tvm.IRModule({"main": cases.from_catalog(operator).function})
    return propose(SearchRequest(tvm.ir.save_json(module), HARDWARE, count, seed=0))
