"""Orders a pack's candidates, since its time may run out before the last."""

from tunefleet.core.hardware import Hardware
from tunefleet.search.rounds import Entrant


def in_order(candidates: list[Entrant], hardware: Hardware) -> list[Entrant]:
    return candidates
