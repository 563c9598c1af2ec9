"""Chooses, from the records of a model's kernels, which to race and which to build."""

from collections.abc import Collection, Mapping

from sqlalchemy.orm import Session

from tunefleet.core import model_choice
from tunefleet.core.model_plan import Recipe
from tunefleet.host.versions import source_digest
from tunefleet_db.queries import standings
from tunefleet_db.queries.standings import Standing
from tunefleet_db.tables import Link, Model
from tunefleet_scheduler.kinds.rivalry import fastest_rivals, groups_among

_CONTENDS_WITHIN = 2.0
"""Times of different tasks are taken at different moments, so only a wide gap settles it."""
_CLOSE_CALL = 1.1
_TRIALS_PER_RACE = 48
"""So that the races take about a tenth as long as the search."""


def worth_racing(session: Session, model: Model) -> set[Link]:
    """Of the kernels that may be chosen: the weightiest close calls, and those that must race."""
    links = model.links.values()
    terms = standings.Terms.of(model.job, weakly_verified=True)
    found = standings.of_tasks(session, {link.task_id for link in links}, terms, 2)
    best = {link: found[link.task_id] for link in links if _is_tuned(link, found[link.task_id])}
    timed = {link: ranked[0].latency_s for link, ranked in best.items()}
    measured_s = {str(link.kernel): seconds for link, seconds in timed.items()}
    allowed_error = model.recipe.allowed_error if model.recipe else None
    chosen = model_choice.choose(model.plan, measured_s, (), allowed_error).calls
    contenders = {*_contenders(timed), *(link for link in timed if link.kernel in chosen)}
    close = sorted(
        (link for link in contenders if _is_close_call(best[link])),
        key=lambda link: (link.kernel not in chosen, -link.weight * timed[link], link.id),
    )
    unfit = {link for link in contenders if _must_race(best[link])}
    return {*unfit, *close[: model.job.trials_reserved // _TRIALS_PER_RACE]}


def close_rivals(session: Session, model: Model) -> list[list[Link]]:
    """The groups of implementations that only a race between them can order."""
    best = _best_of(session, model)
    timed = {link: standing.latency_s for link, standing in best.items()}
    groups = groups_among(_contenders(timed))
    return [group for group in groups if any(link.playoff_s is None for link in group)]


def recipe_for(
    session: Session,
    model: Model,
    shunned: Collection[str] = (),
    allowed_error: float | None = None,
) -> Recipe:
    """From the best records so far. By default it allows the error that the last library did."""
    if allowed_error is None and model.recipe is not None:
        allowed_error = model.recipe.allowed_error
    best = {k: s for k, s in _best_of(session, model).items() if k.kernel not in shunned}
    measured_s = {str(k.kernel): k.playoff_s or standing.latency_s for k, standing in best.items()}
    avoided = model.plan.winograd_kernels & {*shunned}
    choice = model_choice.choose(model.plan, measured_s, avoided, allowed_error)
    records = {str(k.kernel): s.trial.id for k, s in best.items() if k.kernel in choice.calls}
    guessed = [
        name
        for name, link in model.links.items()
        if name in choice.calls and name not in (*records, *shunned) and link.error is None
    ]
    return Recipe(
        choices=choice.implementations,
        calls=choice.calls,
        trials=records,
        guessed=tuple(guessed),
        shunned=tuple(sorted(shunned)),
        source_digest=source_digest(),
        allowed_error=allowed_error,
    )


def _best_of(session: Session, model: Model) -> dict[Link, Standing]:
    found = standings.of_links(session, list(model.links.values()))
    return {link: ranked[0] for link, ranked in found.items() if _is_tuned(link, ranked)}


def _contenders(timed: Mapping[Link, float]) -> list[Link]:
    fastest_s = fastest_rivals(timed)
    return [k for k, s in timed.items() if s <= _CONTENDS_WITHIN * fastest_s[k.alternatives]]


def _must_race(ranked: list[Standing]) -> bool:
    """A race verifies its finalists, and builds those whose binaries are gone.

    A default was timed beside no trial, so one busy moment may be all that put it ahead.
    """
    leader = ranked[0].trial
    is_lucky = leader.origin == "default" and len(ranked) > 1 and ranked[0].spread is None
    return is_lucky or leader.weakly_verified or not leader.binary_blob


def _is_close_call(ranked: list[Standing]) -> bool:
    is_unsettled = any(standing.spread is None for standing in ranked)
    return (
        is_unsettled and len(ranked) > 1 and ranked[1].latency_s < _CLOSE_CALL * ranked[0].latency_s
    )


def _is_tuned(link: Link, ranked: list[Standing]) -> bool:
    """A default that no trial has challenged is most likely slower than a first guess."""
    has_searched = link.trials_reserved > 0 and link.state != "searching"
    return bool(ranked) and (has_searched or any(s.trial.origin != "default" for s in ranked))
