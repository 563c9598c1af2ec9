"""`tunefleet.Database`."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.database import PyDatabase, TuningRecord, Workload

from tunefleet.client import records, targets
from tunefleet.client.client import Client
from tunefleet.client.job import Job
from tunefleet.client.workloads import PluginLike, plugin_files
from tunefleet.client.workloads import Workload as OwnWorkload
from tunefleet.compiler import workloads
from tunefleet.core import isas
from tunefleet.errors import BadInput, JobFailed, TooMany
from tunefleet.formats import stock_files
from tunefleet.protocol.plugin_files import key_of
from tunefleet.protocol.views import RecordView

_ALL = 100
"""More than a task ever has served."""


@derived_object
class Database(PyDatabase):  # type: ignore[misc]
    """A stock database whose records are the cluster's, for the target that is asked about.

    `device` keeps it to one class or kind. `plugins` are those that the records were tuned with.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        device: str | None = None,
        plugins: Sequence[PluginLike] = (),
    ) -> None:
        self._client = client or Client()
        self._device, self._plugins = device, plugins
        self._plugin_set = key_of(plugin_files(plugins))
        self._modules: dict[str, tvm.IRModule] = {}
        self._unverified: list[Job] = []

    def has_workload(self, mod: tvm.IRModule) -> bool:
        return bool(self._find(mod, tvm.target.Target.current(), 1))

    def commit_workload(self, mod: tvm.IRModule) -> Workload:
        """The cluster learns of a workload with its first record."""
        return Workload(mod)

    def commit_tuning_record(self, record: TuningRecord) -> None:
        """Its own time is not believed: the cluster verifies and times it, and queries wait."""
        if any(float(seconds) > stock_files.FAILED_S for seconds in record.run_secs or ()):
            return
        workload = OwnWorkload(record.workload.mod, schedules=[record.trace])
        fields: dict[str, Any] = {"search": False, "reuse": False, "name": "committed record"}
        device = self._device or targets.class_for(self._client, record.target or "llvm")
        try:
            job = self._client.submit(workload, plugins=self._plugins, device=device, **fields)
        except TooMany:
            self.wait()
            job = self._client.submit(workload, plugins=self._plugins, device=device, **fields)
        self._unverified.append(job)

    def wait(self) -> None:
        """Until all that was committed has been measured. What proved wrong is never served."""
        while self._unverified:
            with suppress(JobFailed):
                self._unverified[0].wait(progress=False)
            del self._unverified[0]

    def get_top_k(self, workload: Workload, top_k: int) -> list[TuningRecord]:
        return self._best(workload.mod, tvm.target.Target.current(), int(top_k))

    def query_tuning_record(
        self, mod: tvm.IRModule, target: Any, workload_name: str | None = None
    ) -> TuningRecord | None:
        """Stock's queries for a schedule and for a module go through this one."""
        return next(iter(self._best(mod, target, 1)), None)

    def get_all_tuning_records(self) -> list[TuningRecord]:
        return [self._as_record(view) for view in self._everything()]

    def __len__(self) -> int:
        return len(self._everything())

    def _everything(self) -> list[RecordView]:
        return [
            view for view in self._list(tvm.target.Target.current(), best=_ALL) if view.trace[0]
        ]

    def _best(self, mod: tvm.IRModule, target: Any, count: int) -> list[TuningRecord]:
        found = self._find(mod, target, min(max(count, 1), _ALL))
        if len(classes := sorted({view.device_class for view in found})) > 1:
            raise BadInput(
                f"several device classes fit the target; give the Database a device from "
                f"{', '.join(classes)}"
            )
        # Stock's kernels pack their weights at each call, so such tasks' times mislead.
        first = min(found, key=lambda view: len(view.constants), default=None)
        ours = (view for view in found if first and view.task == first.task)
        # What is slower than the function as it stands is not worth applying.
        faster = takewhile(lambda view: view.trace[0], ours)
        return [self._as_record(view) for view in faster][:count]

    def _find(self, mod: tvm.IRModule, target: Any, count: int) -> list[RecordView]:
        """Hashes may differ between machines, so shapes narrow it down and equality decides."""
        try:
            (function,) = mod.functions.values()
            parsed = workloads.parse_function("main", function, "the workload")
        except (BadInput, TypeError, ValueError):
            return []
        asked = workloads.entry_module(function)
        similar = self._list(
            target, best=count, family=parsed.family, shapes=parsed.signature.shapes
        )
        return [view for view in similar if tvm_ffi.structural_equal(self._module_of(view), asked)]

    def _list(self, target: Any, **filters: object) -> list[RecordView]:
        self.wait()
        filters["plugin_set"] = self._plugin_set
        stated = {} if target is None else targets.stated_in(target)
        isa = isas.isa_of(self._device or "") or targets.isa_in(stated)
        if self._device is not None:
            offered = self._client.resolve(isas.offered_class(self._device))
            filters["device"] = (
                offered if offered.lower() == "cpu" else isas.class_name(offered, isa)
            )
        return [
            view
            for view in self._client.connection.records(**filters)
            if isas.isa_of(view.device_class) == isa
            and not targets.differences(stated, view.target)
        ]

    def _module_of(self, view: RecordView) -> tvm.IRModule:
        if view.workload not in self._modules:
            self._modules[view.workload] = records.fetch_module(
                self._client.connection, view.workload
            )
        return self._modules[view.workload]

    def _as_record(self, view: RecordView) -> TuningRecord:
        return records.as_record(view, self._module_of(view))
