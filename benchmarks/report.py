"""The benchmark's rows as Markdown tables and a plot."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.compare import Row
from benchmarks.interleave import speed
from benchmarks.runs import Run

_VENDORS = ("onnxruntime", "openblas")
_LINES = {"stock": "stock", "lean": "stock, lean builder", "two_minutes": "tunefleet"}


def tables(rows: Mapping[str, Row]) -> str:
    names = {
        name: f"{name}{' (stock reused)' * row.stock_was_reused}" for name, row in rows.items()
    }
    named = {names[name]: row for name, row in rows.items()}
    return "\n\n".join(table(named) for table in (_speeds, _times, _effort, _checks, _transfers))


def plot(rows: Mapping[str, Row], path: Path) -> None:
    columns = min(3, len(rows))
    lines = math.ceil(len(rows) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.6 * lines + 0.4), layout="constrained")
    legend = {}
    for position, (name, row) in enumerate(rows.items(), start=1):
        axes = figure.add_subplot(lines, columns, position, title=name, xscale="log")
        for colour, (key, label) in zip(("C1", "C2", "C0"), _LINES.items(), strict=True):
            if run := (row.stock | row.ours).get(key):
                times, best = _best_so_far(run, statistics.median(row.samples_s[key]))
                (legend[label],) = axes.step(times, best, where="post", color=colour)
        axes.set(xlabel="wall time (s)", ylabel="best latency (µs)", xlim=(2, None), ylim=(0, None))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=90)


def _best_so_far(run: Run, rebuilt_s: float) -> tuple[list[float], list[float]]:
    """The tuner's own figures, scaled to end at the rebuilt winner's time."""
    found = sorted((at, seconds) for at, seconds in run.progress if seconds is not None)
    best = list(itertools.accumulate((seconds for _, seconds in found), min))
    # Trials are stored a batch at a time, and only the batch's best was ever the answer.
    steps = {at: s * rebuilt_s / best[-1] * 1e6 for (at, _), s in zip(found, best, strict=True)}
    return [*steps, run.wall_s], [*steps.values(), rebuilt_s * 1e6]


def _speeds(rows: Mapping[str, Row]) -> str:
    def against(ours: str, *peers: str) -> Callable[[Row], float | None]:
        def ratio(row: Row) -> float | None:
            times = row.samples_s
            found = [speed(times[ours], times[p]) for p in peers if ours in times and p in times]
            return min(found, default=None)

        return ratio

    columns = {
        "stock, in a tenth of its time": against("tenth_of_stock", "stock"),
        "lean stock, in a tenth of its time": against("tenth_of_lean", "lean"),
        "stock, in two minutes": against("two_minutes", "stock"),
        "the faster vendor, in two minutes": against("two_minutes", *_VENDORS),
        "the multiply-add peak": against("two_minutes", "peak"),
    }
    ratios = {name: [column(row) for column in columns.values()] for name, row in rows.items()}
    present = [list(filter(None, column)) for column in zip(*ratios.values(), strict=True)]
    ratios["**geometric mean**"] = [statistics.geometric_mean(c) if c else None for c in present]
    lines = ([name, *(r and f"{r:.2f}×" for r in values)] for name, values in ratios.items())
    return _table(["tunefleet's kernel speed over", *columns], lines)


def _times(rows: Mapping[str, Row]) -> str:
    tuners = ("tenth_of_stock", "two_minutes", "stock", "lean")
    keys = (*tuners, *_VENDORS, "onnxruntime_constant", "peak")
    lines = (
        [name, *((s := row.samples_s.get(k)) and f"{statistics.median(s) * 1e6:.1f}" for k in keys)]
        for name, row in rows.items()
    )
    headers = ("tunefleet, a tenth", "tunefleet, two minutes", "stock", "lean stock")
    others = ("onnxruntime", "OpenBLAS", "onnxruntime, constant weights", "peak")
    return _table(["median µs", *headers, *others], lines)


def _effort(rows: Mapping[str, Row]) -> str:
    def cell(run: Run | None) -> str | None:
        return f"{run.wall_s:.0f} s, {len(run.progress) / run.wall_s:.1f}/s" if run else None

    keys = ("stock", "lean", "tenth_of_stock", "tenth_of_lean", "two_minutes")
    lines = ([name, *(cell((r.stock | r.ours).get(k)) for k in keys)] for name, r in rows.items())
    headers = ("stock", "lean stock", "a tenth", "a tenth of lean", "two minutes")
    return _table(["wall time, trials a second", *headers], lines)


def _checks(rows: Mapping[str, Row]) -> str:
    def line(name: str, row: Row) -> list[str | None]:
        run = row.ours["tenth_of_stock"]
        timed = speed(row.samples_s["anchor"], row.samples_s["tenth_of_stock"])
        first_s, reported = min(at for at, _ in run.progress), run.reported_over_anchor
        return [
            name,
            f"{reported:.2f}" if reported else None,
            f"{timed:.2f}",
            f"{reported / timed - 1:+.0%}" if reported else None,
            f"{first_s:.1f} s",
            f"{first_s / row.import_tvm_s:.1f}×",
        ]

    headers = ["winner over anchor, reported", "timed independently", "off by", "first trial"]
    return _table(["", *headers, "over `import tvm`"], itertools.starmap(line, rows.items()))


def _transfers(rows: Mapping[str, Row]) -> str:
    lines = (
        [f"`{t.operator}`", str(t.cold_budget), str(t.cold or "never"), str(t.warm or "never")]
        for row in rows.values()
        if (t := row.transfer)
    )
    headers = [
        "cold run's trials",
        "within 5% after, cold",
        "within 5% after, beside a tuned shape",
    ]
    return _table(["new shape", *headers], lines)


def _table(headers: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [headers, ["---"] * len(headers), *lines]
    return "\n".join(f"| {' | '.join(str(cell or '') for cell in line)} |" for line in cells)
