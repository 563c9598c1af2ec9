"""Routes for everything but jobs: health, devices and operators."""

from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter

import tunefleet
from tunefleet.core import catalog, limits
from tunefleet.core.rooflines import LARGEST_READ
from tunefleet.errors import Unreachable
from tunefleet.protocol.views import ClusterView, DeviceView, Page, PriorView
from tunefleet.service.settings import FLOWER_PORT
from tunefleet_db import schema
from tunefleet_db.queries import cluster, fleet, priors, workers
from tunefleet_db.tables import Device, FleetPrior
from tunefleet_scheduler.api import backlog
from tunefleet_scheduler.api.context import Context, Paged

_LIMITS = {
    "upload": limits.MAX_UPLOAD_BYTES,
    "sample": limits.MAX_READ_BYTES,
    "plugin": limits.MAX_PLUGIN_BYTES,
    "job": limits.MAX_JOB_BYTES,
}

health = APIRouter(tags=["health"])
router = APIRouter(tags=["cluster"])


@health.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}


@health.get("/readyz")
async def is_ready(context: Context) -> dict[str, str]:
    """Whether jobs can be accepted, which needs only the database."""
    if not await context.lanes.checks.run(schema.is_current, context.database):
        raise Unreachable("the database's schema is old; run `tunefleet migrate`")
    await context.lanes.checks.run(context.database.require_writable)
    return {"status": "ok"}


@router.get("/cluster")
def describe_cluster(context: Context) -> ClusterView:
    settings = context.settings
    has_redis = not settings.broker.startswith("file://")
    with context.database.read() as session:
        return ClusterView(
            version=tunefleet.__version__,
            tvm_version=cluster.tvm_version(session),
            flower_url=settings.flower_url or f":{settings.flower_port or FLOWER_PORT}",
            flower_shows="nothing" if context.jobs_since else "queues" if has_redis else "tasks",
            limits=_LIMITS,
        )


@router.get("/devices")
def list_devices(context: Context, paging: Paged) -> Page[DeviceView]:
    with context.database.read() as session:
        devices = fleet.list_devices(session, paging.cursor or 0, paging.limit + 1)
        live = workers.on_devices(session, [device.id for device in devices])
        backlogs, trained = backlog.backlogs(session), priors.current(session)

        def view(device: Device) -> DeviceView:
            present = live[device.id]
            hardware, roofline = device.device_class.hardware, device.device_class.roofline
            return DeviceView(
                id=str(device.id),
                name=device.name,
                device_class=device.class_name,
                kind=device.device_class.kind,
                host=device.host,
                cores=device.cores,
                target=hardware.target,
                multiprocessors=hardware.cores if hardware.gpu else None,
                isas=list(hardware.isas),
                state=(state := _state_of(present)),
                fault=present[0].fault if state == "faulty" else None,
                utilisation=device.utilisation if present else 0,
                backlog=backlogs[device.class_name],
                peak_flops=roofline and roofline.peak_flops,
                bytes_per_s=roofline and roofline.bytes_per_s(LARGEST_READ),
                prior=_prior_view(trained.get(device.class_name)),
                last_seen_at=device.last_seen_at,
            )

        return paging.page(devices, lambda device: device.id, view)


def _state_of(present: Sequence[workers.Presence]) -> Literal["busy", "idle", "faulty", "offline"]:
    if fit := [worker for worker in present if worker.fault is None]:
        return "busy" if any(worker.is_busy for worker in fit) else "idle"
    return "faulty" if present else "offline"


def _prior_view(prior: FleetPrior | None) -> PriorView | None:
    if prior is None or prior.score is None:
        return None
    return PriorView(
        is_used=prior.trees is not None,
        score=prior.score,
        shipped_score=prior.prior_score or 0,
        estimate_score=prior.estimate_score or 0,
        trials=prior.trials,
        trained_at=prior.trained_at,
    )


@router.get("/operators")
async def list_operators(paging: Paged) -> Page[catalog.Operator]:
    numbered = list(enumerate(catalog.OPERATORS.values(), start=1))[paging.cursor or 0 :]
    return paging.page(numbered, lambda row: row[0], lambda row: row[1])
