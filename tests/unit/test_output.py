import io
import json
import zipfile
from types import SimpleNamespace

import pytest

from tunefleet.core.ranged_functions import LEAST_TWIN, USUAL_TWIN
from tunefleet.errors import BadInput, TunefleetError
from tunefleet.formats import exports
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet_scheduler.api.intake.naming import task_names


def export(*libraries):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("result.json", json.dumps({"kernels": [{"file": n} for n in libraries]}))
        for name in libraries:
            archive.writestr(name, "code")
    return stream.getvalue()


def test_overwriting_replaces_the_earlier_export_and_nothing_else(tmp_path):
    exports.write_export(export("old.so"), tmp_path)
    (tmp_path / "mine.so").write_text("mine")

    exports.write_export(export("new.so"), tmp_path)

    assert {path.name for path in tmp_path.iterdir()} == {"mine.so", "new.so", "result.json"}


def test_a_failed_export_leaves_the_earlier_one_whole(tmp_path):
    exports.write_export(export("old.so"), tmp_path)
    (tmp_path / "new.so").mkdir()
    before = (tmp_path / "result.json").read_text()

    with pytest.raises(TunefleetError, match="could not be written"):
        exports.write_export(export("new.so"), tmp_path)

    assert {path.name for path in tmp_path.iterdir()} == {"old.so", "new.so", "result.json"}
    assert (tmp_path / "result.json").read_text() == before


def test_an_export_cannot_write_outside_its_folder(tmp_path):
    assert exports.write_export(export("../escape.so"), tmp_path / "out") == ["result.json"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_folder_in_use_needs_overwrite(tmp_path):
    (tmp_path / "file").touch()

    exports.check_folder(tmp_path, overwrite=True)
    exports.check_folder(tmp_path / "new" / "deeper", overwrite=False)
    with pytest.raises(BadInput, match=r"not empty.*--overwrite"):
        exports.check_folder(tmp_path, overwrite=False)
    with pytest.raises(BadInput, match="not a folder"):
        exports.check_folder(tmp_path / "file" / "out", overwrite=True)


def test_task_names_are_unique_and_safe():
    def named(function="main", dims=None, kernel=None, **workload):
        spec = WorkloadSpec(**(workload if "op" in workload else {"tvmscript": "x", **workload}))
        return spec, SimpleNamespace(name=function, dims=dims or {}, kernel=kernel)

    names = task_names(
        [
            named("softmax", op="softmax", params={"m": 1, "n": 2}),
            named("softmax", op="softmax", params={"m": 1, "n": 2}, dtype="fp16"),
            named(name="../../etc/passwd"),
            named(name="Model"),
            named(name="***"),
            named(filename="blur.py"),
            named("attend", {"seq": 1}),
            named("attend", {"seq": 1}),
            named("scores", {"seq": 64}, USUAL_TWIN),
            named("scores", {"seq": 1}, LEAST_TWIN),
        ]
    )

    assert names == [
        "softmax_m1_n2",
        "softmax_m1_n2_float16",
        "etc_passwd",
        "Model_2",
        "kernel",
        "blur",
        "attend_seq1",
        "attend_seq1_2",
        "scores",
        "scores_seq1",
    ]


def test_overwriting_a_models_export_removes_its_stale_files(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"kernels": [], "model": {"file": None}}))
    for name in ("model.so", "lowered.json", "model_session.so", "model_weights.bin"):
        (tmp_path / name).touch()

    exports.write_export(export(), tmp_path)

    assert [path.name for path in tmp_path.iterdir()] == ["result.json"]
