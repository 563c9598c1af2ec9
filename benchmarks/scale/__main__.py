"""`make bench-scale`: the cluster under more devices, more stored trials and a long run."""

import argparse
import statistics
from pathlib import Path

from benchmarks.scale import (
    dashboard,
    far_devices,
    history,
    large_fleet,
    lookahead,
    memory,
    sharing,
    throughput,
)

_FLEETS = (100, 1000)
_DEVICES = 16
_TRIAL_S = 0.1
_CONTROL_PLANE_RUNS = 5
"""It is bound by the cores, whose speed drifts."""
_OPERATORS = {
    "matmul": "matmul:m=512,n=512,k=512",
    "skinny_matmul": "matmul:m=16,n=3072,k=768",
    "batch_matmul": "batch_matmul:b=12,m=128,n=128,k=64,transpose_b=true",
    "conv_3x3": "conv2d:h=14,w=14,ci=256,co=256,kh=3,kw=3,padding=1",
    "conv_7x7": "conv2d:h=224,w=224,ci=3,co=64,kh=7,kw=7,stride=2,padding=3",
    "depthwise": "depthwise_conv2d:h=56,w=56,c=128,kh=3,kw=3,padding=1",
    "softmax": "softmax:m=1536,n=128",
    "odd_matmul": "matmul:m=197,n=517,k=333",
    "odd_conv": "conv2d:h=29,w=29,ci=37,co=53,kh=3,kw=3,padding=1",
}


def thousand(out: Path) -> None:
    costs = []
    for count in _FLEETS:
        found = large_fleet.run(out / str(count), count)
        cpu = found.cpu_ms_per_trial
        costs.append(sum(cpu[name] for name in large_fleet.CONTROL_PLANE))
        print(
            f"{count} simulated devices at {large_fleet.TRIAL_S:g} s a trial, on one task: "
            f"{found.busy_share:.1%} busy, {found.trials_per_s:.1f} trials a second, "
            f"{found.server_connections} server connections, "
            f"{found.lost_leases} leases lost; all at work after "
            f"{found.start_s:.0f} s, cancelled in {found.cancel_s:.1f} s"
        )
        print("  CPU ms a trial:", ", ".join(f"{name} {ms:.2f}" for name, ms in cpu.items()))
        for name, (loaded_s, idle_s) in found.requests_s.items():
            print(
                f"  {name}: {loaded_s * 1000:.0f} ms, {loaded_s / idle_s:.2f}× its idle time",
                flush=True,
            )
    print(f"The control plane's cost for a trial grows by {costs[-1] / costs[0]:.2f}×")


def devices(out: Path) -> None:
    def rate(count: int, tasks: int) -> float:
        label = f"simulated devices: {count} at {_TRIAL_S} s a trial, tasks: {tasks}"
        return _show(label, throughput.with_search(out, count, tasks, _TRIAL_S))

    linear = _DEVICES * rate(1, 1)
    print(f"Of linear: {rate(_DEVICES, _DEVICES) / linear:.2f}×")
    print(f"Of linear, on one task: {rate(_DEVICES, 1) / linear:.2f}×")


def far(out: Path) -> None:
    ratios = []
    for near, distant in far_devices.rates(out):
        ratios.append([b / a for a, b in zip(near, distant, strict=True)])
        print(f"Trials a second on each real device: {near} near, {distant} far", flush=True)
    medians = (f"{statistics.median(own):.2f}×" for own in zip(*ratios, strict=True))
    print(f"With {far_devices.DELAY_S:g} s each way: {' and '.join(medians)} of the near rate")


def kernels(out: Path) -> None:
    speeds = []
    for name, operator in _OPERATORS.items():
        one, many = (lookahead.tune(out / f"{name}-{n}", operator, n) for n in (1, _DEVICES))
        speeds.append(lookahead.speed(operator, many, one))
        print(
            f"{name}: {speeds[-1]:.2f}× as fast, tuned as for {_DEVICES} devices; "
            f"chosen on {many.known:.0f} results against {one.known:.0f}",
            flush=True,
        )
    print(f"Geometric mean: {statistics.geometric_mean(speeds):.2f}×")


def control_plane(out: Path) -> None:
    runs = range(_CONTROL_PLANE_RUNS)
    rates = [_show("simulated, at no cost", throughput.control_plane(out)) for _ in runs]
    print(f"Median: {statistics.median(rates):.0f} trials a second")


def stored_trials(out: Path) -> None:
    for name, (seconds, ratio) in history.compare(out).items():
        small = f"{seconds * 1000:.0f} ms with {history.SMALL:,} trials"
        print(f"{name}: {small}, {ratio:.2f}× that with {history.LARGE:,}")


def long_run(out: Path) -> None:
    peaks = {}
    for trials, peak in memory.peaks(out):
        peaks[trials] = peak
        sizes = ", ".join(f"{name} {size >> 20}" for name, size in peak.items())
        print(f"MiB after {trials:,} trials: {sizes}", flush=True)
    for name, early in peaks[memory.EARLY].items():
        ratio = peaks[memory.LATE][name] / early
        print(f"{name}: {ratio:.2f}× from {memory.EARLY} to {memory.LATE:,} trials")


def waits(out: Path) -> None:
    for name, times in sharing.waits(out).items():
        print(f"{name}: {', '.join(f'{seconds:.1f}' for seconds in times)} s")


def long_job(out: Path) -> None:
    for name, seconds in dashboard.times_to_show(out).items():
        print(f"the dashboard's {name}, for {dashboard.TRIALS:,} trials: {seconds:.2f} s")


def _show(label: str, found: throughput.Throughput) -> float:
    costs = ", ".join(f"{name} {ms:.2f}" for name, ms in found.cpu_ms_per_trial.items())
    print(
        f"{label}: {found.trials_per_s:.1f} trials a second, {found.connections} connections; "
        f"CPU ms a trial: {costs}",
        flush=True,
    )
    return found.trials_per_s


def main() -> None:
    every = thousand, devices, far, kernels, control_plane, stored_trials, waits, long_job, long_run
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(parts)}")
    parser.add_argument("--out", type=Path, default=Path("bench-out/scale"), help="for the logs")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part {unknown.pop()}; choose from {', '.join(parts)}")
    for name in options.parts or parts:
        print(f"{name}...", flush=True)
        parts[name](options.out.absolute() / name)


if __name__ == "__main__":
    main()
