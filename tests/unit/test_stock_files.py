"""What is not a sound stock database is refused by name, or by its line's number."""

import json

import pytest

from tunefleet.errors import BadInput
from tunefleet.formats import stock_files
from tunefleet.formats.job_files import assemble_import
from tunefleet.formats.stock_files import RECORDS, WORKLOADS


def workload(module_json="{}"):
    return json.dumps(["1", stock_files.encode_module(module_json)])


def record(index=0, kind="GetSBlock"):
    return json.dumps([index, [[[[kind, [], ["C", "main"], ["b0"]]], []], [0.5], None, None]])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({RECORDS: [record(), "", record()[:-9]]}, f"{RECORDS}, line 3: it is not JSON"),
        ({RECORDS: [record(), "[0, 1]"]}, f"{RECORDS}, line 2: it is not .workload"),
        ({RECORDS: [record(1)]}, "line 1: .* has no workload 1"),
        ({RECORDS: [record().replace('["b0"]', "0")]}, "line 1: its trace or its times"),
        ({WORKLOADS: [workload(), workload()[:-6] + '"]']}, f"{WORKLOADS}, line 2: .*whole module"),
        ({WORKLOADS: [workload('{"nodes": [{"type_key": ""}]}')]}, "old-format MetaSchedule"),
        ({RECORDS: [record(kind="GetBlock")]}, "old-format MetaSchedule"),
    ],
)
def test_a_damaged_or_old_database(tmp_path, files, cause):
    for name, lines in ({WORKLOADS: [workload()], RECORDS: [record()]} | files).items():
        (tmp_path / name).write_text("\r\n".join(lines), encoding="utf-8-sig")

    with pytest.raises(BadInput, match=cause):
        assemble_import(tmp_path, {})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"i": [], "r": [], "v": "v0.6"}, "is an Ansor"),
        ({"i": [], "r": [], "v": 0.1}, "is an AutoTVM log"),
        ({"input": [], "config": {}, "result": [], "version": 0.2}, "is an AutoTVM log"),
        ({"other": 1}, f"has no {WORKLOADS} and no {RECORDS}"),
    ],
)
def test_a_log_of_an_earlier_tuner(tmp_path, row, cause):
    (tmp_path / "tuning.log").write_text(f"# a comment\n{json.dumps(row)}\n")

    for path in (tmp_path, tmp_path / "tuning.log"):
        with pytest.raises(BadInput, match=cause):
            assemble_import(path, {})
