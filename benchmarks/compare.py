"""One operator's row of the benchmark: both tuners, then every winner side by side."""

from pathlib import Path

from pydantic import BaseModel

from benchmarks import interleave, runs, suite, vendors
from benchmarks.runs import OurRun, Run
from tunefleet.compiler.targets import describe_cpu
from tunefleet.host.cores import usable_cores

_SHARE_OF_STOCKS_TIME = 1 / 20
_MINUTE_S = 60


class Row(BaseModel):
    description: str
    stock: Run | None
    ours: dict[str, OurRun]
    samples_s: dict[str, list[float]]


def compare(name: str, folder: Path, with_stock: bool, with_vendors: bool) -> Row:
    case, stock, wall_limits = suite.case_of(name), None, {}
    contenders: dict[str, list[str]] = {}
    if with_stock:
        target = describe_cpu(usable_cores()).target
        stock = runs.run_stock(case, target, folder / "stock", "lean")
        wall_limits["twentieth"] = _SHARE_OF_STOCKS_TIME * stock.wall_s
        contenders["stock"] = ["database", str(stock.folder)]
    if with_vendors:
        wall_limits["minute"] = _MINUTE_S
        contenders |= {library: [library] for library in vendors.libraries_for(case)}
    ours = {
        label: runs.run_ours(case, folder / label, "--seconds", runs.search_seconds(limit))
        for label, limit in wall_limits.items()
    }
    contenders |= {label: ["export", str(run.folder)] for label, run in ours.items()}
    contenders["anchor"] = ["trace", str([*ours.values()][-1].anchor)]
    samples_s = interleave.interleave(name, contenders)
    return Row(description=case.description, stock=stock, ours=ours, samples_s=samples_s)
