"""Checks a model's library against onnxruntime, and times it."""

import time
from dataclasses import replace
from functools import partial

from sqlalchemy.orm import Session

from tunefleet.core import model_files
from tunefleet.core.ranged_functions import LIBRARY, RangedFunction
from tunefleet.protocol.children import Fault
from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.files import Files
from tunefleet_db.model_folders import fetch_onnx, scratch_folder
from tunefleet_db.queries import blobs, job_models, leases
from tunefleet_db.tables import Model
from tunefleet_workers import faults
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure.baseline import REFERENCE_TIME_FACTOR
from tunefleet_workers.measure.messages import ModelCheck, ModelReply, RangedCheck
from tunefleet_workers.measure.station import Station

_FIRST_TIMING_S, _FINAL_TIMING_S = 1.0, 3.0


def check_model(station: Station, lease: Lease, message: BatchMessage) -> str:
    started, reply = time.monotonic(), _check(station, message.job)
    if reply.mismatch is not None:
        station.health.require()
    lease.write(partial(_record, reply, time.monotonic() - started))
    return reply.mismatch or f"the model is right, and takes {reply.latency_s * 1e3:,.2f} ms"


def _check(station: Station, job_id: str) -> ModelReply:
    with station.database.read() as session:
        model = session.get_one(Model, job_id)
        if model.draft is None:
            raise leases.LeaseLost
        built, external = (
            job_models.files_of(model, k) for k in (job_models.DRAFT, job_models.EXTERNAL)
        )
        ranged = _ranged_check(session, model) if model.is_ranged_function else None
        upload, limit_s = model.onnx_blob, model.job.run_timeout_s * len(model.links)
        request_for = partial(
            ModelCheck,
            arguments=model.signature.arguments,
            inputs=blobs.get(session, model.inputs_blob),
            rtol=model.job.rtol,
            atol=model.job.atol,
            limit_s=limit_s,
            timing_s=_FINAL_TIMING_S if model.draft.recipe.is_final else _FIRST_TIMING_S,
            rounded=model.plan.rounded_products(model.draft.recipe.choices),
            limit=model.plan.limit,
            hardware=model.job.device_class.hardware,
        )
    files = Files(station.database)
    try:
        if ranged is not None:
            contents = {name: b"".join(files.chunks(key)) for name, key in built.items()}
            references = [contents[model_files.reference_for(n)] for n in range(len(ranged.probes))]
            return station.device.check_ranged(
                replace(ranged, library=contents[LIBRARY], references=references)
            )
        with scratch_folder() as folder:
            for name, key in built.items():
                files.fetch(key, folder / name)
            return station.device.check_model(
                request_for(fetch_onnx(files, upload, external, folder))
            )
    except Fault as fault:
        return ModelReply(f"it failed: {faults.while_running(fault, limit_s)[1]}")


def _ranged_check(session: Session, model: Model) -> RangedCheck:
    """It lacks its libraries, which are not to be read in a transaction."""
    probes, job = (
        RangedFunction.model_validate_json(blobs.get(session, model.module_blob)).probes,
        model.job,
    )
    return RangedCheck(
        b"", probes, [], job.rtol, job.atol, REFERENCE_TIME_FACTOR * job.run_timeout_s
    )


def _record(reply: ModelReply, seconds: float, session: Session, batch: leases.Held) -> None:
    job_models.add_time(session.get_one(Model, batch.job_id), {"checking": seconds})
    if reply.mismatch is not None:
        job_models.record_failure(session, batch, reply.mismatch, reply.suspects, reply.excess)
        return
    found = reply.relative_error, reply.latency_s, reply.onnxruntime_latency_s, reply.is_disturbed
    job_models.record_check(
        session, batch, job_models.Checked(*found, reply.notes, reply.profile, reply.held_out_error)
    )
