"""What a pack runs on its host: it prints PASS or FAIL for each behaviour."""

import argparse
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from tunefleet.errors import BadInput, TunefleetError
from tunefleet.host.cores import format_cores
from tunefleet.host.gpus import HostGpu
from tunefleet.local import devices
from tunefleet.protocol.children import Step
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import load_settings
from tunefleet_workers.packs import archive, hosts
from tunefleet_workers.packs.self_check import suite
from tunefleet_workers.packs.self_check.behaviours import Behaviour, Behaviours, Unexpected

_TAKE_LOCK = Step[tuple[HostGpu, Path], None](
    "tunefleet_workers.packs.self_check.rival", "take_lock"
)
_LIMIT_S = 60


def main(folder: Path, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="sh PACK", description="Checks one device of this host.")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, cuda:UUID or cpu")
    failed = total = 0
    try:
        for name, check in _behaviours(parser.parse_args(arguments).device, folder):
            try:
                verdict, seen = "PASS", check()
            except Exception as error:
                verdict, seen, failed = "FAIL", str(error) or type(error).__name__, failed + 1
            total += 1
            print(f"{verdict}  {name}{f': {seen}' if seen else ''}", flush=True)
    except TunefleetError as error:
        print(f"FAIL  the device can be used: {error}")
        return 1
    print(f"{total - failed} of {total} passed")
    return int(failed > 0)


def _behaviours(wanted: str, folder: Path) -> Iterator[Behaviour]:
    settings, suites = load_settings(), archive.read_contents(folder)
    device = devices.only(wanted, None)
    gpu, cores = (device, ()) if isinstance(device, HostGpu) else (None, device)
    facts = gpu and gpu.hardware.gpu
    name = suite.name_for(facts.capability) if facts else suite.CPU
    if name not in suites:
        raise BadInput(
            f"it is {name}, and this pack is for {', '.join(suites)}; pack again with --arch {name}"
        )
    with hosts.runner_on(device, settings) as runner:
        described = _describe(gpu) if gpu else f"cores {format_cores(cores)}"
        yield "the device can be used", lambda: described
        if gpu:
            yield "a second worker is refused", lambda: _refusal(runner, gpu, settings.lock_dir)
        yield from Behaviours(suites[name], runner, gpu is not None)


def _describe(gpu: HostGpu) -> str:
    hardware = gpu.hardware
    return (
        f"{hardware.class_name}, {gpu.uuid}, {hardware.target['arch']}, {hardware.cores} "
        f"multiprocessors with {hardware.l1_bytes >> 10} KiB of shared memory each"
    )


def _refusal(other_process: Child, gpu: HostGpu, lock_dir: Path) -> str:
    try:
        with other_process:
            other_process.run(_TAKE_LOCK, (gpu, lock_dir), _LIMIT_S)
    except BadInput:
        return ""
    raise Unexpected("another process got the GPU's lock")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
