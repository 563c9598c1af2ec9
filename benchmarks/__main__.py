"""`make bench`: tunefleet against stock MetaSchedule and the vendor libraries."""

import argparse
from pathlib import Path

from benchmarks import compare, report, suite


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("operators", nargs="*", help=f"default: {' '.join(suite.OPERATORS)}")
    parser.add_argument("--out", type=Path, default=Path("bench-out"))
    parser.add_argument("--reuse-stock", action="store_true", help="keep stock's earlier runs")
    parser.add_argument("--report-only", action="store_true", help="show the rows already there")
    options = parser.parse_args()
    if unknown := set(options.operators) - suite.OPERATORS.keys():
        parser.error(f"no operator {unknown.pop()}; choose from {', '.join(suite.OPERATORS)}")
    out = options.out.absolute()
    for name in () if options.report_only else options.operators or suite.OPERATORS:
        print(f"{name}...", flush=True)
        row = compare.compare(name, out / name, options.reuse_stock)
        (out / name / "row.json").write_text(row.model_dump_json())
    saved = {name: out / name / "row.json" for name in suite.OPERATORS}
    rows = {
        n: compare.Row.model_validate_json(p.read_text()) for n, p in saved.items() if p.exists()
    }
    if not rows:
        parser.error(f"{out} has no rows yet")
    print(report.tables(rows))
    report.plot(rows, out / "progress.png")
    print(f"\nThe plot is {out / 'progress.png'}.")


if __name__ == "__main__":
    main()
