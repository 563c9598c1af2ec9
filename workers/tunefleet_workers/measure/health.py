"""A device's own check, which keeps a faulty one from condemning good trials."""

import logging

from tunefleet.errors import TunefleetError
from tunefleet.protocol.children import Fault
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.outages import DatabaseDown
from tunefleet_db.queries import workers
from tunefleet_workers.lease import Unfit
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import CHECK_BOARD_HEALTH, CHECK_GPU_HEALTH, CHECK_HEALTH
from tunefleet_workers.standby import Standby

_CHECK_LIMIT_S = 60
_FAILURES_TO_TAKE_OUT = 3
_RECHECK_S = 2.0

log = logging.getLogger(__name__)


class Health:
    def __init__(
        self, child: Child, device: Device, database: Database, worker_id: str, standby: Standby
    ) -> None:
        self._device = device
        self._child = child
        self._database = database
        self._worker_id = worker_id
        self._standby = standby
        self._failures = 0

    @property
    def is_failing(self) -> bool:
        return self._failures > 0

    def note_failure(self) -> None:
        self._failures += 1

    def require(self) -> None:
        """Call it before blaming a trial or a batch."""
        if fault := self._check():
            raise Unfit(fault)

    def recover(self) -> None:
        """Wait until a check passes, and the worker's row says so."""
        for _ in self._standby.every(_RECHECK_S):
            fault = self._check()
            if self._failures == _FAILURES_TO_TAKE_OUT:
                log.error("the device is taken out: %s", fault)
            if fault is None and self._show(None):
                log.info("the device passes its health check again")
                return
            if self._failures >= _FAILURES_TO_TAKE_OUT:
                self._show(fault)

    def _show(self, fault: str | None) -> bool:
        try:
            with self._database.write() as session:
                workers.set_fault(session, self._worker_id, fault)
        except DatabaseDown:
            return False
        return True

    def _check(self) -> str | None:
        step = CHECK_HEALTH
        if self._device.is_gpu or self._device.is_board:
            # A board serves one session, and a GPU in exclusive mode admits one process.
            self._device.restart()
            step = CHECK_GPU_HEALTH if self._device.is_gpu else CHECK_BOARD_HEALTH
        try:
            with self._child:
                self._child.run(step, None, _CHECK_LIMIT_S)
        except (Fault, TunefleetError) as error:
            self._failures += 1
            return f"its health check fails: {error}"
        self._failures = 0
        return None
