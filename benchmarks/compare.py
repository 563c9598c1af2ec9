"""One operator's row of the benchmark: both tuners, then every winner side by side."""

from pathlib import Path

from pydantic import BaseModel

from benchmarks import interleave, runs, suite, vendors
from benchmarks.runs import OurRun, Run
from tunefleet.compiler.targets import describe_cpu
from tunefleet.host.cores import usable_cores

_COLD_TRIALS = 128
_CLOSE_ENOUGH = 1.05


class Transfer(BaseModel):
    """Trials until a leader was within 5% of the cold run's result; None if none ever was."""

    operator: str
    cold_budget: int
    cold: int | None
    warm: int | None


class Row(BaseModel):
    operator: str
    stock: dict[str, Run]
    ours: dict[str, OurRun]
    stock_was_reused: bool
    import_tvm_s: float
    samples_s: dict[str, list[float]]
    transfer: Transfer | None


def compare(name: str, folder: Path, reuse_stock: bool) -> Row:
    folder.mkdir(parents=True, exist_ok=True)
    operator = suite.OPERATORS[name]
    script = suite.write_script(operator, folder / f"{name}.py")
    variants = ["stock", "lean"] if name in suite.WITH_LEAN_STOCK else ["stock"]
    reused = reuse_stock and all((folder / f"{variant}.json").exists() for variant in variants)
    stock = {variant: _stock(script, folder, variant, reused) for variant in variants}

    wall_limits = {f"tenth_of_{variant}": run.wall_s / 10 for variant, run in stock.items()}
    wall_limits["two_minutes"] = min(120, stock["stock"].wall_s)
    import_tvm_s = runs.time_to_import_tvm()
    ours = {
        label: runs.run_ours(script, folder / label, "--seconds", runs.search_seconds(limit))
        for label, limit in wall_limits.items()
    }

    contenders = {label: ["database", str(run.folder)] for label, run in (stock | ours).items()}
    contenders["anchor"] = ["trace", str(ours["tenth_of_stock"].anchor)]
    contenders |= {library: [library] for library in vendors.libraries_for(suite.call_of(operator))}
    if suite.call_of(operator).name != "softmax":
        contenders["peak"] = ["peak"]
    return Row(
        operator=operator,
        stock=stock,
        ours=ours,
        stock_was_reused=reused,
        import_tvm_s=import_tvm_s,
        samples_s=interleave.interleave(operator, contenders),
        transfer=_transfer(name, folder, ours["two_minutes"]) if name in suite.NEIGHBOURS else None,
    )


def _stock(script: Path, folder: Path, variant: str, reuse: bool) -> Run:
    saved = folder / f"{variant}.json"
    if not reuse:
        target = describe_cpu(usable_cores()).target
        saved.write_text(
            runs.run_stock(script, target, folder / variant, variant).model_dump_json()
        )
    return Run.model_validate_json(saved.read_text())


def _transfer(name: str, folder: Path, tuned: OurRun) -> Transfer:
    """Each run's successive leaders are timed afresh, beside the cold run's result."""
    operator = suite.NEIGHBOURS[name]
    script = suite.write_script(operator, folder / "neighbour.py")
    cold = runs.run_ours(script, folder / "cold", "--trials", _COLD_TRIALS)
    warm = runs.run_ours(script, folder / "warm", "--trials", _COLD_TRIALS // 4, beside=tuned)
    contenders = {"result": ["database", str(cold.folder)]}
    for label, run in (("cold", cold), ("warm", warm)):
        contenders |= {f"{label} {n}": ["trace", str(p)] for n, p in run.record_holders.items()}
    samples = interleave.interleave(operator, contenders)

    def trials_needed(label: str, run: OurRun) -> int | None:
        behind = {
            n: interleave.speed(samples["result"], samples[f"{label} {n}"])
            for n in run.record_holders
        }
        return min((n for n, factor in behind.items() if factor <= _CLOSE_ENOUGH), default=None)

    return Transfer(
        operator=operator,
        cold_budget=_COLD_TRIALS,
        cold=trials_needed("cold", cold),
        warm=trials_needed("warm", warm),
    )
