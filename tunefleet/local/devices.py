"""Which of this host's devices a command means."""

import os
from collections.abc import Callable

from tunefleet.errors import BadInput
from tunefleet.host import gpus
from tunefleet.host.cores import device_cores
from tunefleet.host.gpus import HostGpu
from tunefleet.protocol import boards
from tunefleet.service.settings import Settings

Device = tuple[int, ...] | HostGpu
"""A CPU device is its cores."""


def named(text: str, cores: str | None) -> list[Device]:
    """`cpu`, `cuda`, `cuda:N` or `cuda:UUID`."""
    name = text.strip().lower()
    if name == "cpu":
        return [device_cores(cores)]
    if name.partition(":")[0] == "cuda":
        return list(gpus.select(name, gpus.find_gpus()))
    if boards.is_an_address(name):
        raise BadInput(f"a board has a worker of its own: tunefleet worker measure --device {text}")
    raise BadInput(f"device '{text.strip()}' cannot be read; write cpu, cuda or cuda:N")


def only(text: str, cores: str | None) -> Device:
    first, *others = found = named(text, cores)
    if others:
        listed = gpus.listing([gpu for gpu in found if isinstance(gpu, HostGpu)])
        raise BadInput(f"a worker has one device, and this host has several; choose from {listed}")
    return first


def for_cluster(settings: Settings, listed: str | None, say: Callable[[str], None]) -> list[Device]:
    """Those listed, or else the CPU and every GPU that can be had."""
    if listed is not None:
        names = [name for name in listed.split(",") if name.strip().lower() != "none"]
        found = [device for name in names for device in named(name, settings.cores)]
        return [device for n, device in enumerate(found) if device not in found[:n]]
    free: list[HostGpu] = []
    try:
        free = _free(gpus.find_gpus(), settings, say) if gpus.has_driver() else []
    except BadInput as error:
        say(f"No GPU is used: {error}")
    return [device_cores(settings.cores), *free]


def for_job(settings: Settings, wanted: str) -> list[Device]:
    """The devices of the one class that a job's `device` means on this host."""
    if not (found := _gpus_meant(wanted)):
        return [device_cores(settings.cores)]
    refusals: list[str] = []
    if free := _free(found, settings, refusals.append):
        return list(free)
    raise BadInput(refusals[0])


def gpu_class(wanted: str) -> str | None:
    """The class that a job's `device` means on this host, if that is of GPUs."""
    return next((gpu.hardware.class_name for gpu in _gpus_meant(wanted)), None)


def _gpus_meant(wanted: str) -> list[HostGpu]:
    wanted = wanted.lower()
    if wanted == "cuda" or wanted.startswith("cuda:"):
        found = gpus.select(wanted, gpus.find_gpus())
    elif wanted.startswith("cuda-") and gpus.has_driver():
        found = [gpu for gpu in gpus.find_gpus() if gpu.hardware.class_name == wanted]
    else:
        return []
    classes = sorted({gpu.hardware.class_name for gpu in found})
    if len(classes) != 1:
        known = classes or sorted({gpu.hardware.class_name for gpu in gpus.find_gpus()})
        problem = "could mean several classes" if classes else "is not on this host"
        raise BadInput(f"device '{wanted}' {problem}; choose from {', '.join(known)}")
    return found


def _free(found: list[HostGpu], settings: Settings, say: Callable[[str], None]) -> list[HostGpu]:
    free = []
    for gpu in found:
        try:
            os.close(gpus.lock(gpu, settings.lock_dir))
        except BadInput as error:
            say(str(error))
        else:
            free.append(gpu)
    return free
