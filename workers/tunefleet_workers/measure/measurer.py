"""Takes one batch at a time for one device, and hands it to the code for its kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tunefleet.errors import TunefleetError
from tunefleet.protocol.children import ChildOptions
from tunefleet.protocol.queues import BatchKind, BatchMessage
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_workers.lease import Lease, Leaser
from tunefleet_workers.measure.batches import candidates, model, plugins, race, reference
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.health import Health
from tunefleet_workers.measure.nurseries import runner_options
from tunefleet_workers.measure.station import Station
from tunefleet_workers.plugins import plugin_reader
from tunefleet_workers.standby import Standby

_BY_KIND: dict[BatchKind, Callable[[Station, Lease, BatchMessage], str]] = {
    "trials": candidates.measure_trials,
    "reference": reference.compute_reference,
    "race": race.race,
    "export": model.check_model,
    "check": plugins.check_plugins,
}


class Measurer:
    def __init__(
        self,
        settings: Settings,
        new_child: Callable[[ChildOptions], Child],
        worker_id: str,
        device_id: int,
        cores: tuple[int, ...],
        standby: Standby,
        is_gpu: bool = False,
    ) -> None:
        options = runner_options(settings.run_memory_mb, settings.lock_dir, cores, is_gpu)
        child = new_child(options)
        device, database = Device(child, is_gpu), Database(settings.database, unattended=True)
        health = Health(new_child(options), device, database, worker_id, standby)
        self._station = Station(device, device_id, database, health)
        self._plugins = plugin_reader(database)
        self._leaser = Leaser(database, worker_id, "measure", settings.lease_s, [child], standby)

    def __call__(self, payload: dict[str, Any]) -> str:
        message = BatchMessage.model_validate(payload)
        summary = self._leaser.run(message, partial(self._work, message))
        self._station.health.recover()
        return summary

    def _work(self, message: BatchMessage, lease: Lease) -> str:
        self._station.device.use_plugins(self._plugins(message.job))
        try:
            return _BY_KIND[message.kind](self._station, lease, message)
        except TunefleetError:
            self._station.health.require()
            raise
