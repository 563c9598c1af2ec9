"""Takes a device of the host on which a pack runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunefleet.host import gpus
from tunefleet.host.gpus import HostGpu
from tunefleet.local.devices import Device
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_workers.measure.nurseries import runner_options, runtime_nursery


@contextmanager
def runner_on(device: Device, settings: Settings) -> Iterator[Child]:
    gpu, cores = (device, ()) if isinstance(device, HostGpu) else (None, device)
    if gpu:
        gpus.lock(gpu, settings.lock_dir)
    options = runner_options(settings.run_memory_mb, settings.lock_dir, cores, gpu is not None)
    with runtime_nursery(gpu) as nursery, Child(nursery.address, options) as runner:
        yield runner
