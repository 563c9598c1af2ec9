"""Orders a pack's candidates, since its time may run out before the last."""

import math

from tunefleet.search.gpu.as_built import slowdown
from tunefleet.search.messages import SearchRequest
from tunefleet.search.prior import Prior
from tunefleet.search.rounds import Entrant


def in_order(candidates: list[Entrant], search: SearchRequest) -> list[Entrant]:
    """By the search's prediction, corrected by each cubin's registers and spills."""
    are_predicted = all(each.predicted_s for each in candidates)

    def expected(each: Entrant) -> float:
        if (point := each.point) is None:
            return math.inf
        prior = Prior.shipped(point.space, search.fleets_trees)
        predicted = each.predicted_s if are_predicted else None
        time = predicted or math.exp(prior.log_cycles([point.features])[0])
        return time * slowdown(point.features, each.usage, search.hardware)

    return sorted(candidates, key=expected)
