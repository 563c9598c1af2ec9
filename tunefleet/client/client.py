"""`tunefleet.Client`."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, Self

from tunefleet.client import torch_models
from tunefleet.client import workloads as reading
from tunefleet.client.attachment import Attachment
from tunefleet.client.connection import Connection
from tunefleet.client.job import Job
from tunefleet.client.servers import own_cpu_class
from tunefleet.client.workloads import PluginLike
from tunefleet.errors import BadInput
from tunefleet.formats import job_files
from tunefleet.protocol.views import DeviceView
from tunefleet.service.settings import Settings, load_settings


class Client:
    """Talks to `server`, else TUNEFLEET_SERVER, else the cluster running in TUNEFLEET_HOME.

    Failing those, its first call starts the embedded cluster, which stops when it is closed.
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        home: str | PathLike[str] | None = None,
    ) -> None:
        self._cluster = Attachment(load_settings(server=server, token=token, home=home), _embedded)
        weakref.finalize(self, self._cluster.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A later call connects again."""
        self._cluster.close()

    def submit(
        self,
        *workloads: Any,
        schedules: Sequence[Any] = (),
        plugins: Sequence[PluginLike] = (),
        progress: bool = True,
        example_inputs: Any = None,
        **fields: Any,
    ) -> Job:
        """`fields` are the job's, such as `trials`, `seconds` and `device`.

        A workload is a PrimFunc, an IRModule, a list of TE tensors, an ONNX model, PyTorch's
        exported program or its module with `example_inputs`, whatever the command line takes, a
        dict of workload fields, or a `Workload`. `progress` is shown for a large upload.
        """
        if schedules and len(workloads) != 1:
            raise BadInput("give `schedules` with one workload, or a `Workload` for each")
        reader = job_files.Reader()
        for plugin in reading.plugin_files(plugins):
            reader.add_plugin(plugin)
        for workload in workloads:
            if example_inputs is not None and torch_models.is_model(workload):
                workload = reading.Workload(workload, example_inputs=example_inputs)
            reading.add_workload(reader, workload, schedules)
        submission = reader.submission(fields)
        submission.spec.device = self.resolve(submission.spec.device)
        return Job(
            self, self._cluster.call(lambda connection: connection.send(submission, progress))
        )

    def tune(self, *workloads: Any, progress: bool = True, **options: Any) -> Job:
        """`submit`, and then wait."""
        return self.submit(*workloads, progress=progress, **options).wait(progress=progress)

    def import_database(
        self,
        folder: str | PathLike[str],
        *,
        plugins: Sequence[PluginLike] = (),
        inputs: Sequence[str | PathLike[str]] | str | PathLike[str] = (),
        **fields: Any,
    ) -> Job:
        """Start verifying and timing the traces of an export, or of a stock `JSONDatabase`.

        `plugins` and `inputs`, its `.npz` files, are those that an export's job had.
        """
        samples = [Path(inputs)] if isinstance(inputs, str | PathLike) else [*map(Path, inputs)]
        files = reading.plugin_files(plugins)
        submission = job_files.assemble_import(Path(folder), fields, files, samples)
        submission.spec.device = submission.spec.device and self.resolve(submission.spec.device)
        return Job(self, self._cluster.call(lambda connection: connection.send(submission)))

    def job(self, job_id: str) -> Job:
        return Job(self, self._cluster.call(lambda connection: connection.job(job_id)))

    def devices(self) -> list[DeviceView]:
        return self._cluster.call(lambda connection: list(connection.devices()))

    def resolve(self, device: str) -> str:
        """On its own cluster, `cpu` means this machine's, whatever others the home remembers."""
        connection, is_cpu = self.connection, device.lower() in ("cpu", "llvm")
        is_own_cpu = self._cluster.is_own and is_cpu
        return own_cpu_class(connection, self._cluster.settings) if is_own_cpu else device

    @property
    def connection(self) -> Connection:
        return self._cluster.connection

    @property
    def attachment(self) -> Attachment:
        return self._cluster


def _embedded(settings: Settings) -> AbstractContextManager[Callable[[], None]]:
    from tunefleet.local.embedded import embedded_cluster

    return embedded_cluster(settings)
