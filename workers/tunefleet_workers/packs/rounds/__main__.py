"""What the pack of a round runs on its host."""

import argparse
import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tunefleet.errors import BadInput, TunefleetError
from tunefleet.host import cpus
from tunefleet.host.cores import format_cores
from tunefleet.host.gpus import HostGpu
from tunefleet.local import devices
from tunefleet.search.rounds import Results, TaskResults
from tunefleet.service.children.handle import Aborted
from tunefleet.service.settings import Settings, load_settings
from tunefleet_workers.measure.device import Device
from tunefleet_workers.packs import archive, hosts
from tunefleet_workers.packs.rounds import cargo, pytorch
from tunefleet_workers.packs.rounds.measuring import TaskRound

_WRITING_S = 0.5
_PYTORCHS_SHARE = 0.3


def main(folder: Path, arguments: list[str]) -> int:
    packed: cargo.Cargo = archive.read_contents(folder)[cargo.NAME]
    options, settings = _read_options(arguments, packed), load_settings()
    deadline = time.monotonic() + options.seconds - archive.seconds_since_start() - _WRITING_S
    device = _fitting(devices.only(options.device, settings.cores), packed)
    found = _measure(packed, device, settings, options.python, deadline)
    # Read back, so that the checksum is of each number as the cluster will read it.
    results = Results.model_validate_json(
        _with_identity(found, packed, device, settings).model_dump_json()
    )
    try:
        options.out.write_text(results.sealed().model_dump_json())
    except OSError as error:
        raise TunefleetError(f"{options.out} cannot be written: {error.strerror}") from None
    for task, own in zip(packed.tasks, found, strict=True):
        print(_summary(own, len(task.candidates)))
    print(f"Take {options.out} to the cluster, and run: tunefleet import {options.out.name}")
    measured = (entrant.measured for task in found for entrant in task.entrants[1:])
    return int(not any(each and each.outcome == "ok" for each in measured))


def _read_options(arguments: list[str], packed: cargo.Cargo) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sh PACK", description="Verifies and times a round of candidates on this host."
    )
    usual = "cuda:0" if packed.hardware.gpu else "cpu"
    parser.add_argument("--device", default=usual, help=f"cpu, cuda:N or cuda:UUID ({usual})")
    parser.add_argument("--seconds", type=float, default=300, help="end within so long (300)")
    parser.add_argument("--out", type=Path, required=True, help="the results file to write")
    parser.add_argument("--python", default="python3", help="a Python that may have PyTorch")
    options = parser.parse_args(arguments)
    if not 0 < options.seconds < threading.TIMEOUT_MAX:
        parser.error("--seconds must be a number above 0")
    if options.out.is_file():
        parser.error(f"{options.out} exists, and may not have been imported; choose another name")
    if options.out.is_dir() or not os.access(options.out.parent, os.W_OK):
        parser.error(f"{options.out} cannot be written; name a file in a folder that is yours")
    return options


def _fitting(device: devices.Device, packed: cargo.Cargo) -> devices.Device:
    wanted = packed.hardware
    built_for = wanted.target["arch"] if wanted.gpu else packed.class_name
    if isinstance(device, HostGpu):
        if (arch := device.hardware.target["arch"]) == built_for:
            return device
        raise BadInput(
            f"this pack is for {built_for}, and the GPU is {arch}; "
            f"pack again with --arch {arch.removesuffix('a')}"
        )
    if wanted.gpu or len(device) < wanted.cores or not cpus.is_like(wanted, device[0]):
        raise BadInput(
            f"this pack is for {built_for}, and this host's CPU is another "
            f"({cpus.model_name('')}, {len(device)} cores); run it on a device of that kind"
        )
    return device[: wanted.cores]


def _measure(
    packed: cargo.Cargo, device: devices.Device, settings: Settings, python: str, deadline: float
) -> list[TaskResults]:
    """Whatever ends it early, what has been measured is kept."""
    with hosts.runner_on(device, settings) as runner:
        rounds = [
            TaskRound(task, packed.spec, Device(runner, isinstance(device, HostGpu)))
            for task in packed.tasks
        ]
        timer = threading.Timer(deadline - time.monotonic(), runner.abort)
        timer.daemon = True
        timer.start()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: runner.abort())
        limit_s = _PYTORCHS_SHARE * (deadline - time.monotonic())
        theirs = pytorch.time_operators([t.operator for t in packed.tasks], device, python, limit_s)
        with suppress(Aborted):
            for position, each in enumerate(rounds):
                print(f"Measuring {packed.tasks[position].subject.name}...", flush=True)
                now = time.monotonic()
                try:
                    each.run(now + (deadline - now) / (len(rounds) - position))
                except TunefleetError as error:
                    print(f"warning: {error}", file=sys.stderr)
    return [
        each.results.model_copy(update={"pytorch_s": seconds})
        for each, seconds in zip(rounds, theirs, strict=True)
    ]


def _with_identity(
    found: list[TaskResults], packed: cargo.Cargo, device: devices.Device, settings: Settings
) -> Results:
    if isinstance(device, HostGpu):
        hardware, name, cores = device.hardware, f"cuda:{device.uuid}", []
    else:
        hardware, name, cores = packed.hardware, f"cpu:{format_cores(device)}", list(device)
    is_same = (hardware.model, hardware.cores) == (packed.hardware.model, packed.hardware.cores)
    return Results(
        format="tunefleet round 1",
        job_name=packed.job_name,
        spec=packed.spec,
        class_name=(is_same and packed.class_name) or hardware.class_name,
        hardware=hardware,
        host=settings.machine,
        device=name,
        cores=cores,
        tasks=found,
    )


def _summary(found: TaskResults, packed_count: int) -> str:
    if found.error is not None:
        return f"{found.subject.name}: {found.error}"
    default, *others = (entrant.measured for entrant in found.entrants if entrant.measured)
    right = [each for each in (default, *others) if each.outcome == "ok"]
    times = [p.latency_s for p in found.race.placings] or [each.latency_s for each in right]
    best_s = min(filter(None, times), default=math.nan)
    failed = sum(each.outcome != "ok" for each in others)
    parts = [
        f"{len(others)} of {packed_count} tried, {failed} failed",
        f"best {best_s * 1e6:,.2f} µs",
    ]
    for name, seconds in (("the default", default.latency_s), ("PyTorch", found.pytorch_s)):
        if seconds:
            parts.append(f"{seconds / best_s:.2f}× the speed of {name} ({seconds * 1e6:,.2f} µs)")
    return f"{found.subject.name}: {'; '.join(parts)}"


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
    except TunefleetError as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.exit_code)
