"""Compares trials that raced at different times, on a machine whose speed has drifted since."""

import statistics
from collections.abc import Iterable, Mapping

Times = Mapping[int, float]
"""Seconds, by trial."""


def on_one_scale(races: Iterable[Times], anchor_ratios: Mapping[int, float]) -> dict[int, float]:
    """Each trial's time as the last of these races would have found it.

    A trial that missed a race keeps its distance from the fastest earlier one that took part.
    So a trial never passes one that has beaten it, unless they meet again.
    """
    times: dict[int, float] = {}
    for race in races:
        if returning := [trial for trial in race if trial in times]:
            holder = min(returning, key=times.__getitem__)
            drift = race[holder] / times[holder]
        else:
            paces = _anchors_time(race, anchor_ratios), _anchors_time(times, anchor_ratios)
            drift = paces[0] / paces[1] if paces[0] and paces[1] else 1
        times = {trial: seconds * drift for trial, seconds in times.items()} | dict(race)
    return times


def anchors_time(timed: Iterable[tuple[float | None, float | None]]) -> float:
    """What turns ratios into seconds, given trials' times and ratios. 0 if none has both.

    The anchor's own stored time is one measurement, which may have been disturbed or withdrawn.
    """
    times = [seconds / ratio for seconds, ratio in timed if seconds and ratio]
    return statistics.median(times) if times else 0


def _anchors_time(times: Times, anchor_ratios: Mapping[int, float]) -> float:
    return anchors_time((seconds, anchor_ratios.get(trial)) for trial, seconds in times.items())
