"""Moves a job's model from its tuned kernels to a checked library."""

from sqlalchemy.orm import Session

from tunefleet.core import model_plan
from tunefleet.core.model_plan import Recipe
from tunefleet.core.traces import TraceJson
from tunefleet_db.queries import job_models, standings
from tunefleet_db.queries.standings import Standing
from tunefleet_db.tables import Link, Model
from tunefleet_scheduler.kinds.rivalry import fastest_rivals

_BESIDE_THE_DEFAULT = 2
_CONTENDS_WITHIN = 2.0
"""Times of different tasks are taken at different moments, so only a wide gap settles it."""


def contenders(session: Session, model: Model) -> set[Link]:
    """The kernels that may yet be chosen, and so deserve a final race."""
    links = model.links.values()
    terms = standings.Terms.of(model.job, weakly_verified=True)
    best = standings.of_tasks(session, {link.task_id for link in links}, terms, _BESIDE_THE_DEFAULT)
    timed = {
        link: ranked[0].latency_s for link in links if _is_tuned(link, ranked := best[link.task_id])
    }
    chosen = model_plan.choose(model.plan, {str(k.kernel): s for k, s in timed.items()}).calls
    fastest_s = fastest_rivals(timed)
    return {
        link
        for link, seconds in timed.items()
        if link.kernel in chosen or seconds <= _CONTENDS_WITHIN * fastest_s[link.alternatives]
    }


def draft_recipe(session: Session, model: Model, cautious: bool = False) -> Recipe:
    """From the best records so far. It has no starters yet."""
    links = list(model.links.values())
    found, finals = standings.of_links(session, links), standings.finals_of(session, links)
    best = {link: ranked[0] for link, ranked in found.items() if _is_tuned(link, ranked)}
    # Rivals race one after another, so those times are the ones to compare.
    raced = {link.alternatives for link in finals}
    measured_s = {
        str(link.kernel): standing.latency_s
        for link, standing in best.items()
        if cautious or link in finals or link.alternatives not in raced
    }
    choice = model_plan.choose(model.plan, measured_s, winograd=not cautious)
    records = {str(k.kernel): s.trial.id for k, s in best.items() if k.kernel in choice.calls}
    return Recipe(
        choices=choice.implementations, calls=choice.calls, trials=records, cautious=cautious
    )


def _is_tuned(link: Link, ranked: list[Standing]) -> bool:
    """A default that no trial has challenged is most likely slower than a first guess."""
    searched = (standing.trial.origin != "default" for standing in ranked)
    return bool(ranked) and (link.trials_reserved > 0 or any(searched))


def untried(model: Model) -> list[Link]:
    """The chosen kernels that the budget did not reach."""
    recipe = model.recipe
    return [
        link
        for name, link in model.links.items()
        if recipe and name in recipe.calls and name not in recipe.trials
        if not link.trials_reserved and link.error is None
    ]


def advance(session: Session, model: Model) -> bool:
    """For a job whose links have all ended. True once the model has too."""
    if model.state == "tuning":
        if (hardware := model.job.device_class.described) is None:
            return False
        model.recipe, model.state = draft_recipe(session, model), "starting"
        # On a GPU, a kernel without trials gets dlight's schedule as it is built.
        if hardware.gpu or not untried(model):
            job_models.add_export(session, model)
    elif model.state == "failed":
        job_models.drop_library(session, model)
        _try_cautiously(session, model)
    return model.state in ("checked", "failed")


def store_starters(session: Session, model: Model, starters: dict[str, TraceJson]) -> None:
    """The job's row must be locked."""
    if model.state == "starting" and model.recipe and model.job.finished_at is None:
        model.recipe = model.recipe.model_copy(update={"starters": starters})
        job_models.add_export(session, model)


def _try_cautiously(session: Session, model: Model) -> None:
    """Without the two likely causes: schedules never verified alone, and Winograd's rounding."""
    if (failed := model.recipe) is None or failed.cautious:
        return
    recipe = draft_recipe(session, model, cautious=True)
    if failed.starters or recipe.choices != failed.choices:
        warning = (
            f"model.so has no Winograd kernels and no unverified schedules, and may be slow, "
            f"because with them {model.error}"
        )
        model.recipe, model.job.warnings = recipe, [*model.job.warnings, warning]
        job_models.add_export(session, model)
