"""A job's model: what its library is built from, and what the workers report of it."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from tunefleet.core.signatures import Signature
from tunefleet.protocol import steps
from tunefleet_db.queries import blobs, leases
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Batch, Model, Trial


@dataclass(frozen=True)
class Checked:
    relative_error: float
    latency_s: float
    onnxruntime_latency_s: float | None
    disturbed: bool


def new_model(session: Session, upload: str, parsed: steps.ParsedModel) -> Model:
    return Model(
        onnx_blob=upload,
        inputs_blob=blobs.put(session, parsed.inputs),
        module_blob=blobs.put(session, parsed.module_json),
        signature=Signature(arguments=tuple(parsed.arguments), flop_count=0),
        plan=parsed.plan,
        recipe=None,
    )


def add_export(session: Session, model: Model) -> None:
    """A batch that builds the library and then checks it. Any link will do to route it."""
    model.state, model.error = "building", None
    session.add(Batch(link=next(iter(model.links.values())), kind="export", size=1))


def build_request(
    session: Session, model: Model, linker: str | None, cuda: steps.CudaBuild | None = None
) -> steps.ModelBuild:
    recipe, links = model.recipe, model.links
    if recipe is None:
        raise leases.LeaseLost
    traces = {name: session.get_one(Trial, key).trace for name, key in recipe.trials.items()}
    target = model.job.device_class.hardware.target
    kernels = {
        # The stored workload, since the trace names its blocks.
        name: steps.BuildRequest(
            task.workload.module_json, target, trace, task.conditions.constants
        )
        for name, trace in (recipe.starters | traces).items()
        for task in [links[name].task]
    }
    choice = steps.ModelChoice(blobs.get(session, model.module_blob), model.plan, recipe.choices)
    return steps.ModelBuild(choice, kernels, target, linker, cuda)


def record_library(session: Session, batch: Held, library: bytes) -> None:
    session.get_one(Model, batch.job_id).library_blob = blobs.put(session, library)
    leases.pass_to_measure(session, batch)


def record_check(session: Session, batch: Held, checked: Checked) -> None:
    model = session.get_one(Model, batch.job_id)
    model.state, model.relative_error = "checked", checked.relative_error
    model.latency_s, model.onnxruntime_latency_s = checked.latency_s, checked.onnxruntime_latency_s
    model.disturbed = checked.disturbed
    leases.finish(session, batch)


def record_failure(session: Session, batch: Held, error: str) -> None:
    model = session.get_one(Model, batch.job_id)
    model.state, model.error = "failed", error
    leases.finish(session, batch)


def drop_library(session: Session, model: Model) -> None:
    library, model.library_blob = model.library_blob, None
    blobs.release(session, [library])
