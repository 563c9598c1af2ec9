"""`/metrics`. All of it comes from the database, so any API replica speaks for the cluster."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector
from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.core.measurements import Outcome
from tunefleet.protocol.views import ACTIVE_STATES
from tunefleet_db.queries import batch_groups, fleet, jobs, tallies, workers
from tunefleet_db.queries.tallies import Labels
from tunefleet_db.tables import Stage
from tunefleet_scheduler.api import backlog
from tunefleet_scheduler.api.context import Context

_BY_STAGE = ("stage", "device_class")

router = APIRouter(tags=["cluster"])


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(context: Context) -> Response:
    """In Prometheus's text format."""
    registry = CollectorRegistry()
    with context.database.read() as session:
        registry.register(_Cluster(session))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Cluster(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._classes = [known.name for known in fleet.device_classes(session)]
        self._totals = tallies.totals(session)

    def collect(self) -> Iterator[Metric]:
        yield from self._work_done()
        yield from self._backlog()
        yield from self._devices()

    def _work_done(self) -> Iterator[Metric]:
        yield _counter(
            "trials",
            "Finished trials.",
            ("outcome", "device_class"),
            self._from_zero("trials", get_args(Outcome)),
        )
        yield _counter(
            "lease_expiries",
            "Batches taken back from a worker that stopped answering.",
            _BY_STAGE,
            self._from_zero("lease_expiries", get_args(Stage)),
        )
        yield self._summary("stage", "Time that a batch spent in a stage.", "stage_runs", "stage_s")
        yield self._summary(
            "queue_wait", "Time from sending a batch to its claim.", "queue_waits", "queue_wait_s"
        )

    def _backlog(self) -> Iterator[Metric]:
        active = jobs.active(self._session, None)
        states: dict[Labels, float] = {(state,): 0 for state in ACTIVE_STATES}
        wanted: dict[Labels, float] = {(isas.offered_class(name),): 0 for name in self._classes}
        for job in active:
            states[job.state,] += 1
            wanted[job.offered_class,] += backlog.trials_wanted(job)
        yield _gauge("jobs", "Jobs that have not ended.", ("state",), states)
        yield _gauge("backlog_trials", "Trials that jobs still want.", ("device_class",), wanted)
        opened = Counter[Labels]()
        for group in batch_groups.open_groups(self._session):
            opened[group.queue, group.state] += group.count
        yield _gauge("batches", "Batches that have not ended.", ("queue", "state"), opened)
        slots = workers.live_slots(self._session)
        yield _gauge(
            "worker_slots",
            "Batches that live workers can take at once.",
            ("queue",),
            {(queue,): count for queue, count in slots.items()},
        )

    def _devices(self) -> Iterator[Metric]:
        labels = ("id", "host", "device", "device_class")
        devices = {(str(n), *rest): is_up for n, *rest, is_up in workers.devices_up(self._session)}
        busy_s = self._totals["device_s"]
        yield _gauge(
            "device_up",
            "Whether the device has a live worker that takes work.",
            labels,
            devices,
        )
        yield _counter(
            "device_busy_seconds",
            "Time that the device has held batches. Its rate is the utilisation.",
            labels,
            {key: busy_s.get(key[:1], 0) for key in devices},
        )

    def _from_zero(self, name: tallies.Name, kinds: Sequence[str]) -> dict[Labels, float]:
        """Prometheus would miss the first event of a series that was not there before it."""
        zeros: dict[Labels, float] = {(k, known): 0 for k in kinds for known in self._classes}
        return zeros | self._totals[name]

    def _summary(self, name: str, text: str, count: tallies.Name, total: tallies.Name) -> Metric:
        family = SummaryMetricFamily(f"tunefleet_{name}_seconds", text, labels=_BY_STAGE)
        seconds = self._totals[total]
        for labels, runs in self._totals[count].items():
            family.add_metric(labels, int(runs), seconds[labels])
        return family


def _counter(name: str, text: str, labels: Labels, values: Mapping[Labels, float]) -> Metric:
    return _filled(CounterMetricFamily(f"tunefleet_{name}", text, labels=labels), values)


def _gauge(name: str, text: str, labels: Labels, values: Mapping[Labels, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"tunefleet_{name}", text, labels=labels), values)


def _filled(
    family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Labels, float]
) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
