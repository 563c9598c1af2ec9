"""The benchmark's rows as Markdown tables."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.compare import Row
from benchmarks.interleave import speed
from benchmarks.runs import Run
from benchmarks.vendors import LIBRARIES


def tables(rows: Mapping[str, Row]) -> str:
    return "\n\n".join([_speeds(rows), _effort(rows)])


def table(headers: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [headers, ["---"] * len(headers), *lines]
    return "\n".join(f"| {' | '.join(str(cell or '') for cell in line)} |" for line in cells)


def _against(row: Row, ours: str, peers: Iterable[str]) -> tuple[float, str] | None:
    """Our speed over the fastest of them, and its name."""
    times = row.samples_s
    return min(((speed(times[ours], times[p]), p) for p in peers if p in times), default=None)


def _speeds(rows: Mapping[str, Row]) -> str:
    lines, columns = [], (list[float](), list[float]())
    for kind, row in rows.items():
        stock, vendor = _against(row, "twentieth", ["stock"]), _against(row, "minute", LIBRARIES)
        for column, found in zip(columns, (stock, vendor), strict=True):
            column += found[:1] if found else ()
        label, run = [*row.ours.items()][-1]
        own = f"{statistics.median(row.samples_s[label]) * 1e6:,.0f}"
        share = run.share_of_limit and f"{run.share_of_limit:.0%}"
        ratios = (found and f"{found[0]:.2f}×" for found in (stock, vendor))
        lines.append([kind, row.description, own, share, *ratios, vendor and vendor[1]])
    for name, of in (("Geometric mean", statistics.geometric_mean), ("Median", statistics.median)):
        lines.append([name, "", "", "", *(f"{of(c):.2f}×" if c else "" for c in columns), ""])
    headers = "Kind", "Shape", "Our µs", "Of the limit", "Over stock", "Over the vendors", "Fastest"
    return table(headers, lines)


def _effort(rows: Mapping[str, Row]) -> str:
    def spent(run: Run | None) -> str | None:
        return f"{len(run.stored_at_s)} in {run.wall_s:.0f} s" if run else None

    def line(kind: str, row: Row) -> list[str | None]:
        label, run = [*row.ours.items()][-1]
        timed = speed(row.samples_s["anchor"], row.samples_s[label])
        off = run.reported_over_anchor and f"{run.reported_over_anchor / timed - 1:+.0%}"
        runs = row.stock, row.ours.get("twentieth"), row.ours.get("minute")
        return [kind, *map(spent, runs), f"{min(run.stored_at_s):.1f} s", off or None]

    headers = "Kind", "Stock's trials", "In a twentieth", "In a minute", "First result", "Off by"
    return table(headers, (line(*each) for each in rows.items()))
