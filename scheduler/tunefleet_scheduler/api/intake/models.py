"""Reads a job's model in a child, and stores the weights that come out of it."""

import time
from dataclasses import dataclass

from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.core.limits import MAX_UPLOAD_BYTES, MODEL_COPIES
from tunefleet.errors import TooLarge
from tunefleet.protocol import steps
from tunefleet.protocol.spec import JobSpec, WorkloadSpec
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.files import Files, Stored
from tunefleet_db.model_folders import fetch_onnx, scratch_folder, store_tensors
from tunefleet_db.queries import job_models
from tunefleet_db.tables import Model
from tunefleet_scheduler.api.intake.devices import resolve_class

_LIMIT_S = 400
_SLOWEST_BYTES_PER_S = 10 << 20


@dataclass(frozen=True)
class ReadModel:
    workload: WorkloadSpec
    parsed: steps.ParsedModel
    weights: Stored | None = None
    seconds: float = 0

    def row(self, session: Session) -> Model:
        model = job_models.new_model(session, self.workload.onnx, self.parsed)
        weights = {job_models.WEIGHTS: self.weights.attach(session)} if self.weights else {}
        job_models.set_files(session, model, job_models.SOURCE, weights)
        job_models.set_files(session, model, job_models.EXTERNAL, self.workload.external_data)
        job_models.add_time(model, {"reading": self.seconds})
        return model


def read_model(
    database: Database,
    child: Child,
    workload: WorkloadSpec,
    label: str,
    samples: list[bytes],
    spec: JobSpec,
) -> tuple[steps.Parsed, ReadModel]:
    """Its uploads must be there. Raises `Fault` too."""
    started, upload, files = time.monotonic(), workload.onnx or "", Files(database)
    if (
        size := sum(map(files.size, {upload, *workload.external_data.values()}))
    ) > MAX_UPLOAD_BYTES:
        raise TooLarge(
            f"{label} and its weights take over {MAX_UPLOAD_BYTES >> 30} GiB, which is the limit; "
            "tune a part of it, cut out with onnx.utils.extract_model"
        )
    with database.read() as session:
        offered = resolve_class(session, spec.device)
        for_cpu, hardware = offered.kind == "cpu", offered.described
    hardware = isas.restrict(hardware, spec.isa) if hardware and spec.isa else hardware
    features = hardware.features if hardware else ()
    with scratch_folder() as folder:
        onnx = fetch_onnx(files, upload, workload.external_data, folder)
        source = folder / "source.weights"
        request = steps.ModelRequest(
            workload,
            label,
            samples,
            onnx,
            source,
            spec.precision,
            for_cpu,
            features,
            spec.max_error,
            has_only_avx2=bool(hardware and isas.has_only_avx2(hardware)),
        )
        with child.with_room(MODEL_COPIES * (size + sum(map(len, samples)))):
            parsed = child.run(steps.PARSE_MODEL, request, _LIMIT_S + size / _SLOWEST_BYTES_PER_S)
        assert parsed.model is not None
        weights = store_tensors(files, request.weights, parsed.model.weight_extents)
    return parsed, ReadModel(workload, parsed.model, weights, time.monotonic() - started)
