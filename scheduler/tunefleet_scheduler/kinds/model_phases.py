"""Gives a job's model a checked library: a first one at once, and a last one after the search."""

from sqlalchemy.orm import Session

from tunefleet.core.model_plan import Draft, Recipe
from tunefleet_db.queries import job_models
from tunefleet_db.tables import Model
from tunefleet_scheduler.kinds.model_choices import recipe_for

_MOST_RETREATS = 2
_MOST_TIGHTENINGS = 3
"""After so many, no layer is rounded."""
_MARGIN = 0.9


def start(session: Session, model: Model) -> None:
    """Order the first library, once the target is known."""
    if model.state == "tuning" and model.draft is None and model.job.device_class.described:
        job_models.add_draft(session, model, recipe_for(session, model))


def adopt(session: Session, model: Model, earlier: Model) -> None:
    """Take an earlier job's library, if it is the very one that would be built and checked."""
    recipe = earlier.recipe
    if recipe is None or earlier.disturbed or _source_of(model) != _source_of(earlier):
        return
    if recipe.builds_the_same(recipe_for(session, model, (), recipe.allowed_error)):
        job_models.copy_library(session, earlier, model)


def _source_of(model: Model) -> object:
    files = [job_models.files_of(model, kind) for kind in (job_models.SOURCE, job_models.EXTERNAL)]
    return model.onnx_blob, model.inputs_blob, model.module_blob, model.plan, files


def settle_failure(session: Session, model: Model) -> None:
    """Try again with less, if that may help. Otherwise any library that is served stands."""
    if (draft := model.draft) is None or draft.error is None:
        return
    job_models.drop_draft(session, model)
    if (retreat := (_tightened if draft.excess else _retreat)(session, model, draft)) is not None:
        job_models.add_draft(session, model, retreat)
    elif model.recipe is None:
        model.state, model.error = "failed", draft.error
    else:
        model.recipe = model.recipe.model_copy(update={"is_final": True})
        model.notes = [
            *model.notes,
            f"the model has none of this job's tuned kernels, since with them {draft.error}",
        ]


def finish(session: Session, model: Model) -> bool:
    """For a job whose races are over. True once the library that is served is the last."""
    if model.draft is not None or model.job.device_class.described is None:
        return False
    if (served := model.recipe) is not None and served.is_final:
        return True
    recipe = recipe_for(session, model)
    if served is not None and served.builds_the_same(recipe_for(session, model, served.shunned)):
        return True
    job_models.add_draft(session, model, recipe.model_copy(update={"is_final": True}))
    return False


def _retreat(session: Session, model: Model, draft: Draft) -> Recipe | None:
    """Without the suspects' schedules or, if there are none, all that no trial has verified."""
    failed, winograd = draft.recipe, model.plan.winograd_kernels
    open_to_doubt = {*failed.guessed, *(winograd & failed.calls.keys())}
    open_to_doubt |= {*model.plan.written} & failed.calls.keys() - {*failed.shunned}
    suspects = (
        {*draft.suspects} & {*open_to_doubt, *failed.trials} if draft.suspects else open_to_doubt
    )
    if not suspects or len(failed.failures) >= _MOST_RETREATS:
        return None
    shunned = {*failed.shunned, *suspects, *(() if draft.suspects else winograd)}
    kept = {"is_final": failed.is_final, "failures": (*failed.failures, draft.error)}
    return recipe_for(session, model, shunned, failed.allowed_error).model_copy(update=kept)


def _tightened(session: Session, model: Model, draft: Draft) -> Recipe | None:
    """With as much less rounding as its error was too large."""
    failed = draft.recipe
    if not model.plan.rounded_products(failed.choices):
        return None
    allowed = _MARGIN * model.plan.expected_error(failed.choices) / draft.excess
    allowed *= failed.tightenings < _MOST_TIGHTENINGS
    kept = failed.model_dump(include={"is_final", "failures"})
    recipe = recipe_for(session, model, failed.shunned, allowed)
    return recipe.model_copy(update=kept | {"tightenings": failed.tightenings + 1})
