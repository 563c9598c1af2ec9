"""Checks a model's library against onnxruntime, and times it."""

from functools import partial

from sqlalchemy.orm import Session

from tunefleet.protocol.children import Fault
from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import blobs, job_models, leases
from tunefleet_db.tables import Model
from tunefleet_workers import faults
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure.messages import ModelCheck, ModelReply
from tunefleet_workers.measure.station import Station


def check_model(station: Station, lease: Lease, message: BatchMessage) -> str:
    with station.database.read() as session:
        request = _model_check(session, session.get_one(Model, message.job))
    try:
        reply = station.device.check_model(request)
    except Fault as fault:
        reply = ModelReply(f"it failed: {faults.while_running(fault, request.limit_s)[1]}")
    if reply.mismatch is not None:
        station.health.require()
        lease.write(partial(job_models.record_failure, error=reply.mismatch))
        return reply.mismatch
    found = reply.relative_error, reply.latency_s, reply.onnxruntime_latency_s, reply.is_disturbed
    lease.write(partial(job_models.record_check, checked=job_models.Checked(*found)))
    return f"the model is right, and takes {reply.latency_s * 1e3:,.2f} ms"


def _model_check(session: Session, model: Model) -> ModelCheck:
    if model.library_blob is None:
        raise leases.LeaseLost
    job = model.job
    return ModelCheck(
        library=blobs.get(session, model.library_blob),
        onnx=blobs.get(session, model.onnx_blob),
        arguments=model.signature.arguments,
        inputs=blobs.get(session, model.inputs_blob),
        rtol=job.rtol,
        atol=job.atol,
        limit_s=job.run_timeout_s * len(model.links),
    )
