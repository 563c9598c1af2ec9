"""`make bench-search`: how soon each strategy finds the best of a pool of recorded timings."""

import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import suite
from benchmarks.search import pools, replay
from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.compiler.targets import describe_cpu
from tunefleet.host.cores import usable_cores
from tunefleet.search import prior
from tunefleet.search.prior import Prior
from tunefleet.search.training import train


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--pools", type=Path, default=Path("bench-out", "pools.jsonl"))
    parser.add_argument("--seeds", type=int, default=6, help="shapes of each kind to have there")
    parser.add_argument("--shipped", action="store_true", help="test the shipped prior on them")
    parser.add_argument("--train", action="store_true", help="replace the shipped prior")
    options = parser.parse_args()
    _collect(options.pools, options.seeds)
    recorded = pools.read(options.pools)
    if options.train:
        trees = train([pool.observations for pool in recorded], Prior(), replay.ROUNDS)
        Path(prior.__file__).with_name(prior.SHIPPED_FILE).write_bytes(trees.to_bytes())
        return
    shipped = dict.fromkeys(suite.KINDS, Prior.shipped()) if options.shipped else None
    print(f"{len(recorded)} pools, {sum(len(pool.observations) for pool in recorded)} timings\n")
    print(replay.ablation(recorded, shipped or replay.priors_without_each_kind(recorded)))


def _collect(path: Path, seeds: int) -> None:
    """Adds those that the file lacks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    hardware, there = describe_cpu(usable_cores()), {pool.name for pool in pools.read(path)}
    names = (f"{kind}@{seed}" for seed, kind in itertools.product(range(seeds), suite.KINDS))
    if not (lacking := [name for name in names if name not in there]):
        return
    with ProcessPoolExecutor(hardware.cores, multiprocessing.get_context("fork")) as builders:
        # They must be forked before this process has threads, or is pinned.
        builders.submit(int).result()
        start_thread_pool()
        for name in lacking:
            print(name, file=sys.stderr, flush=True)
            pool = pools.collect(name, hardware, builders, Prior.shipped())
            with path.open("a") as file:
                print(pool.model_dump_json(), file=file)


if __name__ == "__main__":
    main()
