"""`make bench-search`: how soon each strategy finds the best of a pool of recorded timings."""

import argparse
import itertools
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import suite
from benchmarks.search import gpu_suite, pools, replay
from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.compiler.targets import describe_cpu
from tunefleet.core.hardware import Hardware
from tunefleet.host.cores import usable_cores
from tunefleet.host.gpus import find_gpus
from tunefleet.search import prior
from tunefleet.search.messages import OWN_CPU_SPACE, OWN_GPU_SPACE
from tunefleet.search.prior import Prior
from tunefleet.search.training import train

_FORKING = multiprocessing.get_context("fork")
_GPUS_TURN: AbstractContextManager[object] = _FORKING.Lock()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--pools", type=Path, help="default: a file in bench-out")
    parser.add_argument("--seeds", type=int, default=6, help="shapes of each kind to have there")
    parser.add_argument("--shipped", action="store_true", help="test the shipped prior on them")
    parser.add_argument("--train", action="store_true", help="replace the shipped prior")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    path = options.pools or Path("bench-out", "gpu_pools.jsonl" if is_gpu else "pools.jsonl")
    kinds, space = (gpu_suite.KINDS, OWN_GPU_SPACE) if is_gpu else (suite.KINDS, OWN_CPU_SPACE)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    there = {pool.name for pool in pools.read(path)}
    names = (f"{kind}@{seed}" for seed, kind in itertools.product(range(options.seeds), kinds))
    if lacking := [name for name in names if name not in there]:
        for pool in (_on_a_gpu if is_gpu else _on_the_cpu)(lacking):
            print(pool.name, file=sys.stderr, flush=True)
            with path.open("a") as file:
                print(pool.model_dump_json(), file=file)
    recorded = pools.read(path)
    if options.train:
        prior.ship(space, train([pool.observations for pool in recorded], Prior(), replay.ROUNDS))
        return
    shipped = dict.fromkeys(kinds, Prior.shipped(space)) if options.shipped else None
    print(f"{len(recorded)} pools, {sum(len(pool.observations) for pool in recorded)} timings\n")
    print(replay.ablation(recorded, shipped or replay.priors_without_each_kind(recorded)))


def _on_the_cpu(names: list[str]) -> Iterator[pools.Pool]:
    hardware = describe_cpu(usable_cores())
    with ProcessPoolExecutor(hardware.cores, _FORKING) as builders:
        # They must be forked before this process has threads, or is pinned.
        builders.submit(int).result()
        start_thread_pool()
        for name in names:
            yield pools.collect(name, hardware, Prior.shipped(OWN_CPU_SPACE), builders.map)


def _on_a_gpu(names: list[str]) -> Iterator[pools.Pool]:
    """Building takes far longer than timing, so each core collects pools of its own."""
    hardware = find_gpus()[0].hardware
    with ProcessPoolExecutor(len(usable_cores()), _FORKING) as collectors:
        for done in as_completed(collectors.submit(_in_turns, n, hardware) for n in names):
            if error := done.exception():
                print(f"A pool is left out: {error}", file=sys.stderr, flush=True)
            else:
                yield done.result()


def _in_turns(name: str, hardware: Hardware) -> pools.Pool:
    return pools.collect(name, hardware, Prior.shipped(OWN_GPU_SPACE), turn=_GPUS_TURN)


if __name__ == "__main__":
    main()
