"""Takes one batch at a time for one device, and hands it to the code for its kind."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tunefleet.errors import BoardAway, TunefleetError
from tunefleet.protocol.children import ChildOptions
from tunefleet.protocol.queues import BatchKind, BatchMessage
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_workers.lease import Lease, Unfit
from tunefleet_workers.measure.batches import candidates, model, plugins, race, reference
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.health import Health
from tunefleet_workers.measure.messages import CONNECT, Board
from tunefleet_workers.measure.nurseries import runner_options
from tunefleet_workers.measure.station import Station
from tunefleet_workers.plugins import plugin_reader
from tunefleet_workers.slot import Slot, Work
from tunefleet_workers.standby import Standby

_CONNECTING_S = 15
_Handler = Callable[[Station, Lease, BatchMessage], str]
_BY_KIND: dict[BatchKind, _Handler] = {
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
        board: Board | None = None,
    ) -> None:
        options = runner_options(settings.run_memory_mb, settings.lock_dir, cores, is_gpu)
        if board is not None and not board.address.is_this_host:
            options = replace(options, turn="shared")
        child, checker = new_child(options), new_child(options)
        if board is not None:
            for each in (child, checker):
                each.begin_with(CONNECT, board, board.patience_s + _CONNECTING_S)
        device = Device(child, is_gpu, board is not None)
        database = Database(settings.database, unattended=True)
        health = Health(checker, device, database, worker_id, standby)
        self._station = Station(device, device_id, database, health)
        self._plugins = plugin_reader(database)
        self._slot = Slot(database, worker_id, "measure", settings.lease_s, [child], standby)

    def __call__(self, payload: dict[str, Any]) -> str:
        message = BatchMessage.model_validate(payload)
        summary = self._slot.run(message, partial(self._work_for, message))
        if self._station.health.is_failing:
            with self._slot.turn:
                self._station.health.recover()
        return summary

    def _work_for(self, message: BatchMessage) -> Work:
        station, plugins = self._station, self._plugins(message.job)
        if message.kind == "trials":
            measure: _Handler = partial(candidates.measure_trials, station.read(message))
        else:
            measure = _BY_KIND[message.kind]

        def work(lease: Lease) -> str:
            station.device.use_plugins(plugins)
            try:
                return measure(station, lease, message)
            except BoardAway as away:
                station.health.note_failure()
                raise Unfit(str(away)) from away
            except TunefleetError:
                station.health.require()
                raise
            finally:
                if station.device.is_board:
                    # Others may be waiting for it at its tracker.
                    station.device.restart()

        return work
