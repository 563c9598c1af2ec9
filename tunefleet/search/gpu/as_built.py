"""Corrects a candidate's estimate by what its kernels turned out to take, without running them."""

import math
from collections.abc import Sequence

from tunefleet.core.hardware import Hardware
from tunefleet.core.libraries import Usage
from tunefleet.search.choices import ceil_div
from tunefleet.search.features import ESTIMATE, STAGE_CYCLES, Features, stages_of
from tunefleet.search.gpu import machine

_LIMITS = "busy_share", "stalled_share", "l2_share", "memory_share"
_READ = STAGE_CYCLES, "blocks", "threads", "shared_bytes", "active_warps", *_LIMITS
_SPILL_THAT_DOUBLES = 512
"""So many bytes of a thread, moved to memory and back, take as long as its own work."""


def slowdown(features: Features, usage: Sequence[Usage], hardware: Hardware) -> float:
    """Its time over its estimate. The longest stage is taken for the hungriest kernel."""
    stages = [*stages_of(features, _READ)]
    if not stages or not usage:
        return 1.0
    log_cycles, blocks, threads, shared_bytes, active_warps, *limits = max(stages)
    (busy, stalled, *others), (registers, spilled_bytes, _) = limits, max(usage)
    queued = ceil_div(int(blocks), hardware.cores)
    assumed = int(active_warps) // ceil_div(int(threads), machine.WARP)
    resident = machine.resident_blocks(hardware, int(threads), registers, int(shared_bytes))
    stalled *= ceil_div(queued, max(1, resident)) / ceil_div(queued, assumed)
    busy *= 1 + spilled_bytes / _SPILL_THAT_DOUBLES
    added = machine.overlapped([busy, stalled, *others]) - machine.overlapped(limits)
    return 1 + added * math.exp(log_cycles - features[ESTIMATE])
