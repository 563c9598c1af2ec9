"""`make bench`: tunefleet against stock MetaSchedule, the vendors and its first release."""

import argparse
import random
import sys
from pathlib import Path

from benchmarks import compare, demo, report, suite


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"default: {' '.join(suite.COMPARED)}")
    parser.add_argument("--out", type=Path, default=Path("bench-out"))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the shapes")
    parser.add_argument("--only", choices=("stock", "vendors", "demo"), help="a part")
    options = parser.parse_args()
    if unknown := {*options.kinds} - {*suite.KINDS}:
        parser.error(f"no kind {unknown.pop()}; choose from {', '.join(suite.KINDS)}")
    out, rows = options.out.absolute(), {}
    if options.only == "demo":
        print(demo.report(out / "demo"))
        return
    kinds = options.kinds or list(suite.COMPARED)
    # Stock takes minutes for each, so a plain run stays under an hour by giving it every second.
    for_stock = kinds if options.kinds or options.only else kinds[options.seed % 2 :: 2]
    for kind in kinds:
        parts = options.only != "vendors" and kind in for_stock, options.only != "stock"
        print(name := f"{kind}@{options.seed}", file=sys.stderr, flush=True)
        rows[kind] = compare.compare(name, out / kind, *parts)
        (out / kind / "row.json").write_text(rows[kind].model_dump_json())
    print(f"Seed {options.seed}", report.tables(rows), sep="\n\n")


if __name__ == "__main__":
    main()
