"""The two files of a stock `JSONDatabase`, read without TVM, and the formats mistaken for them."""

import base64
import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.core.traces import TraceJson, is_trace
from tunefleet.errors import BadInput
from tunefleet.formats import documents

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"

_SIZE = struct.Struct("<Q")
FAILED_S = 1e9
"""Stock stores a failed trial as one that took 1e10 s."""
_SNIFFED_BYTES, _SNIFFED_FILES = 1 << 20, 100
_TUNE_AGAIN = "tune its workloads again with `tunefleet tune`"


@dataclass(frozen=True)
class StockRecord:
    line: int
    trace: TraceJson
    latency_s: float | None
    has_failed: bool
    target_kind: str | None


@dataclass
class StockWorkload:
    line: int
    module_json: str
    records: list[StockRecord] = field(default_factory=list)


def decode_module(text: str) -> str:
    packed = base64.b64decode(text, validate=True)
    if _SIZE.unpack_from(packed)[0] != len(packed) - _SIZE.size:
        raise ValueError("it is cut short")
    return packed[_SIZE.size :].decode()


def encode_module(module_json: str) -> str:
    content = module_json.encode()
    return base64.b64encode(_SIZE.pack(len(content)) + content).decode()


def find_files(path: Path) -> tuple[Path, Path]:
    """In a folder, or beside the one that is named."""
    folder = path.parent if path.name in (WORKLOADS, RECORDS) else path
    if all((folder / name).is_file() for name in (WORKLOADS, RECORDS)):
        return folder / WORKLOADS, folder / RECORDS
    if not path.exists():
        raise BadInput(f"{path} does not exist; give the work_dir of a stock tuning run")
    for file in sorted(folder.iterdir())[:_SNIFFED_FILES] if folder.is_dir() else [path]:
        try:
            with file.open("rb") as opened:
                lines = opened.read(_SNIFFED_BYTES).splitlines()
            first = json.loads(next(line for line in lines if line.startswith(b"{")))
        except (OSError, ValueError, StopIteration):
            continue
        _refuse_log(first, str(file))
    missing = " and no ".join(n for n in (WORKLOADS, RECORDS) if not (folder / n).is_file())
    raise BadInput(
        f"{path} has no {missing}; give the work_dir of a stock tuning run, or a pack's results"
    )


def read(workloads_file: bytes, records_file: bytes) -> list[StockWorkload]:
    """Raises `BadInput`, with the line's number, for the first thing that is wrong."""
    workloads = [_workload(*row) for row in _rows(workloads_file, WORKLOADS)]
    for line, row in _rows(records_file, RECORDS):
        match row:
            case [int(index), [list(trace), list() | None as seconds, dict() | None as target, _]]:
                if not 0 <= index < len(workloads):
                    raise damaged(RECORDS, line, f"{WORKLOADS} has no workload {index}")
                workloads[index].records.append(_record(line, trace, seconds or [], target or {}))
            case _:
                raise damaged(RECORDS, line, "it is not [workload, [trace, times, target, types]]")
    return workloads


def damaged(file: str, line: int, cause: str) -> BadInput:
    return BadInput(f"{file}, line {line}: {cause}; mend or remove that line. Nothing was imported")


def _rows(content: bytes, file: str) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(documents.decode(content, file).split("\n"), start=1):
        if not text.strip() or text.lstrip().startswith("#"):
            continue
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise damaged(file, line, f"it is not JSON ({getattr(error, 'msg', error)})") from None
        _refuse_log(row, file)
        yield line, row


def _workload(line: int, row: Any) -> StockWorkload:
    try:
        _, encoded = row
        module_json = decode_module(encoded)
    except (TypeError, ValueError, struct.error):
        raise damaged(WORKLOADS, line, "it is not [hash, a whole module in base64]") from None
    if '"type_key"' in module_json or '"tir.PrimFunc"' in module_json:
        raise _old_format(WORKLOADS, line)
    return StockWorkload(line, module_json)


def _record(line: int, trace: TraceJson, seconds: list[Any], target: dict[str, Any]) -> StockRecord:
    if not is_trace(trace) or not all(isinstance(each, int | float) for each in seconds):
        raise damaged(RECORDS, line, "its trace or its times are malformed")
    if any(instruction[0] == "GetBlock" for instruction in trace[0]):
        raise _old_format(RECORDS, line)
    latency_s = sum(seconds) / len(seconds) if seconds else None
    kind = target.get("kind")
    return StockRecord(line, trace, latency_s, (latency_s or 0) > FAILED_S, kind and str(kind))


def _old_format(file: str, line: int) -> BadInput:
    return BadInput(
        f"{file}, line {line}: this is an old-format MetaSchedule database, from a TVM whose "
        f"modules and traces the present one cannot read; {_TUNE_AGAIN}"
    )


def _refuse_log(row: object, file: str) -> None:
    match row:
        case {"i": _, "r": _, "v": str()}:
            tuner = "an Ansor (auto_scheduler)"
        case {"i": _, "r": _} | {"input": _, "result": _}:
            tuner = "an AutoTVM"
        case _:
            return
    raise BadInput(f"{file} is {tuner} log, and TVM no longer has that tuner; {_TUNE_AGAIN}")
