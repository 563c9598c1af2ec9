"""`make bench-models`: whole models against onnxruntime and OpenVINO."""

import argparse
from pathlib import Path

from benchmarks.models import decoders, peers, ranges, waiting, zoo
from benchmarks.models.compare import Row, compare

_HEADER = (
    "| model | tuned for | wall time | tasks | trials | ms | onnxruntime, ms | ours over theirs "
    "| as the job reported | agreement | second job |"
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=zoo.case_for.__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--out", type=Path, default=Path("bench-out", "models"))
    parser.add_argument(
        "--only", choices=("speed", "peers", "decoders", "waiting", "ranges"), help="a part"
    )
    parser.add_argument(
        "--precision",
        choices=zoo.AGAINST_PEERS,
        default="model",
        help="for peers; int8 takes quantised files",
    )
    parser.add_argument("--rounds", type=int, default=3, help=waiting.__doc__)
    options = parser.parse_args()
    if options.only in (None, "waiting"):
        print(waiting.report(options.out.absolute() / "waiting", options.rounds), end="\n\n")
    if options.only in (None, "ranges"):
        print(ranges.report(options.out.absolute() / "ranges", options.seconds / 3), end="\n\n")
    if options.only in (None, "peers"):
        usual = zoo.AGAINST_PEERS[options.precision]
        names, folder = options.models or usual, options.out.absolute() / "peers"
        for line in peers.report(names, folder, options.seconds, options.precision == "bf16"):
            print(line, flush=True)
    if options.only in (None, "decoders"):
        print(*decoders.report(options.out.absolute() / "decoders", options.seconds), sep="\n")
    if options.only in (None, "speed"):
        _report_speed(options)


def _report_speed(options: argparse.Namespace) -> None:
    rows = {}
    for name in options.models or zoo.TARGETED:
        print(f"{name}...", flush=True)
        folder = options.out.absolute() / name
        rows[name] = compare(name, folder, options.seconds)
        (folder / "row.json").write_text(rows[name].model_dump_json())
        print(_line(name, rows[name]), flush=True)
    print(_HEADER, "| --- " * (_HEADER.count("|") - 1) + "|", sep="\n")
    for name, row in rows.items():
        print(_line(name, row))
    for name, row in rows.items():
        print(f"\n{name}:", ", ".join(f"{k} {share:.0%}" for k, share in row.heaviest.items()))


def _line(name: str, row: Row) -> str:
    return (
        f"| {name} | {row.seconds:.0f} s | {row.wall_s:.0f} s | {row.tasks} | {row.trials} "
        f"| {row.latency_s * 1e3:.1f} | {row.onnxruntime_s * 1e3:.1f} | {row.ratio:.2f} "
        f"| {row.reported_ratio:.2f} | {row.agreement} "
        f"| {row.second_trials} trials, {row.second_wall_s:.0f} s |"
    )


if __name__ == "__main__":
    main()
