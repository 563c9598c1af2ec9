"""A job's model: what its library is built from, and what the workers report of it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.core import model_files
from tunefleet.core.model_plan import CompiledKernel, Draft, Recipe
from tunefleet.core.profiles import Profile
from tunefleet.core.signatures import Signature
from tunefleet.protocol import steps
from tunefleet_db.columns import upsert
from tunefleet_db.queries import blobs, leases
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Batch, Model, ModelFile, StoredKernel

# The kinds of a model's files. Each is the start of their names.
SOURCE, EXTERNAL, DRAFT, SERVED = "source/", "external/", "draft/", "served/"
WEIGHTS = "weights"
"""The source file that its lowered module names."""


@dataclass(frozen=True)
class Checked:
    relative_error: float
    latency_s: float
    onnxruntime_latency_s: float | None
    disturbed: bool
    notes: tuple[str, ...] = ()
    profile: Profile | None = None
    held_out_error: float | None = None


def new_model(session: Session, upload: str | None, parsed: steps.ParsedModel) -> Model:
    """A function with ranges of sizes has no upload."""
    module = blobs.put(session, parsed.module_json)
    return Model(
        onnx_blob=upload or module,
        inputs_blob=blobs.put(session, parsed.inputs),
        module_blob=module,
        signature=Signature(arguments=tuple(parsed.arguments), flop_count=0),
        plan=parsed.plan,
        recipe=None,
        draft=None,
    )


def files_of(model: Model, kind: str) -> dict[str, str]:
    """Their blobs, by the rest of their names."""
    found = {f.name.removeprefix(kind): f.blob for f in model.files if f.name.startswith(kind)}
    if kind == SERVED and not found and model.library_blob and model.state == "checked":
        return {model_files.STOCK_LIBRARY: model.library_blob}
    return found


def profile_of(session: Session, model: Model | None) -> Profile | None:
    """Of the library that is served."""
    key = model and files_of(model, SERVED).get(model_files.PROFILE)
    return Profile.model_validate_json(blobs.get(session, key)) if key else None


def set_files(session: Session, model: Model, kind: str, files: Mapping[str, str]) -> None:
    old = [file for file in model.files if file.name.startswith(kind)]
    for file in old:
        model.files.remove(file)
    if old:
        session.flush()
    model.files += [ModelFile(name=kind + name, blob=blob) for name, blob in files.items()]
    blobs.release(session, [file.blob for file in old])


def onnx_bytes(session: Session, model: Model) -> int:
    uploads = {model.onnx_blob, *files_of(model, EXTERNAL).values()}
    return sum(blobs.size_of(session, key) for key in uploads)


def add_time(model: Model, phases_s: Mapping[str, float]) -> None:
    model.phases_s = dict(Counter(model.phases_s or {}) + Counter(phases_s))


def add_draft(session: Session, model: Model, recipe: Recipe) -> None:
    """With a batch that builds the library and then checks it. Any link will do to route it."""
    model.draft = Draft(recipe=recipe)
    session.add(Batch(link=next(iter(model.links.values())), kind="export", size=1))


def fail_draft(model: Model, error: str, suspects: tuple[str, ...] = (), excess: float = 0) -> None:
    if model.draft is not None:
        model.draft = Draft(
            recipe=model.draft.recipe, error=error, suspects=suspects, excess=excess
        )


def drop_draft(session: Session, model: Model) -> None:
    model.draft = None
    set_files(session, model, DRAFT, {})


def stored_kernels(
    session: Session, wanted: Collection[tuple[int, str]]
) -> dict[tuple[int, str], CompiledKernel]:
    """By task and key."""
    query = select(StoredKernel).where(
        StoredKernel.task_id.in_({task for task, _ in wanted}),
        StoredKernel.key.in_({key for _, key in wanted}),
    )
    return {(row.task_id, row.key): row.kernel for row in session.scalars(query)}


def store_kernels(session: Session, kernels: Mapping[tuple[int, str], CompiledKernel]) -> None:
    for task_id, key in sorted(kernels):
        row = {"task_id": task_id, "key": key, "kernel": kernels[task_id, key]}
        session.execute(upsert(session, StoredKernel).values(row).on_conflict_do_nothing())


def record_library(session: Session, batch: Held, files: Mapping[str, str]) -> None:
    set_files(session, session.get_one(Model, batch.job_id), DRAFT, files)
    leases.pass_to_measure(session, batch)


def record_check(session: Session, batch: Held, checked: Checked) -> None:
    """The draft takes the place of the library that was served."""
    model = session.get_one(Model, batch.job_id)
    if model.draft is None:
        raise leases.LeaseLost
    model.recipe = model.draft.recipe.model_copy(update={"held_out_error": checked.held_out_error})
    model.notes, model.disturbed = [*checked.notes], checked.disturbed
    model.state, model.relative_error = "checked", checked.relative_error
    model.latency_s, model.onnxruntime_latency_s = checked.latency_s, checked.onnxruntime_latency_s
    drafted = files_of(model, DRAFT).items()
    files = {name: key for name, key in drafted if not name.startswith(model_files.FOR_THE_CHECK)}
    if checked.profile is not None:
        files[model_files.PROFILE] = blobs.put(session, checked.profile.model_dump_json().encode())
    set_files(session, model, SERVED, files)
    drop_draft(session, model)
    leases.finish(session, batch)


def copy_library(session: Session, origin: Model, model: Model) -> None:
    """With the findings of its check."""
    set_files(session, model, SERVED, files_of(origin, SERVED))
    model.state, model.recipe, model.notes = origin.state, origin.recipe, [*origin.notes]
    model.relative_error, model.latency_s = origin.relative_error, origin.latency_s
    model.onnxruntime_latency_s = origin.onnxruntime_latency_s


def record_failure(
    session: Session, batch: Held, error: str, suspects: tuple[str, ...] = (), excess: float = 0
) -> None:
    fail_draft(session.get_one(Model, batch.job_id), error, suspects, excess)
    leases.finish(session, batch)
