"""Links that are implementations of one operator, of which only the fastest is used."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy.orm import Session

from tunefleet_db.queries import batches, standings
from tunefleet_db.tables import Job, Link

_RIVALRY = 3
"""An implementation that is a quarter behind its rival gets about half the attention."""


def groups_among(links: Iterable[Link]) -> list[list[Link]]:
    groups: dict[int, list[Link]] = defaultdict(list)
    for link in links:
        groups[link.alternatives].append(link)
    return [group for group in groups.values() if len(group) > 1]


def fastest_rivals(timed: Mapping[Link, float]) -> dict[int, float]:
    """The best time in each group of alternatives."""
    return {link.alternatives: timed[link] for link in sorted(timed, key=lambda k: -timed[k])}


def chances(timed: Mapping[Link, float]) -> dict[Link, float]:
    """Roughly how likely each is to be the one that is used: 1 for a leader."""
    best_s = fastest_rivals(timed)
    return {link: math.pow(best_s[link.alternatives] / s, _RIVALRY) for link, s in timed.items()}


def playoffs_are_over(session: Session, job: Job, groups: Sequence[Sequence[Link]]) -> bool:
    """Orders a race between each group's winners, once. The job's row must be locked.

    Their own races were at different moments, and a machine drifts by more than most rivals differ.
    """
    if not groups:
        return True
    ordered = batches.playoffs_of(session, job.id) or [
        batches.add_playoff(session, next(iter(winners)), len(winners))
        for group in groups
        if len(winners := standings.winners_of(session, group)) > 1
    ]
    return all(batch.finished_at for batch in ordered)
