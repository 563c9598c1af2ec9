"""One operator and one model through one embedded cluster. `make check` runs this too."""

import json
import subprocess
import sys

import numpy as np

from tests.support import onnx_models
from tests.support.program import EXAMPLES, Site
from tunefleet.host.cores import usable_cores


def test_tune_writes_files_that_stock_tvm_uses(tmp_path):
    site = Site(tmp_path, as_installed=True)
    model = onnx_models.model("(float[4,24] x) => (float[4,40] y)", "y = Gemm (x, w)", w=(24, 40))
    (site.folder / "dense.onnx").write_bytes(model.SerializeToString())

    job = site.json("tune", "matmul:m=96,n=80,k=64", "dense.onnx", "--trials", 10)

    folder = site.folder / "tunefleet-out" / job["id"]
    assert (job["state"], job["stop_reason"], job["trials"]) == ("succeeded", "trials", 10)
    assert job["tasks"][0]["target"]["num-cores"] == len(usable_cores())
    assert 0 < job["tasks"][0]["share_of_limit"] <= 1
    result = json.loads((folder / "result.json").read_text())
    assert result["model"].items() >= job["model"].items()
    assert (result | {"model": job["model"]}).items() >= job.items()
    records = map(json.loads, (folder / "database_tuning_record.json").read_text().splitlines())
    fastest_s = min(record[1][0] for workload, record in records if workload == 0)
    assert abs(fastest_s / job["tasks"][0]["best_latency_s"] - 1) < 1e-6
    use_export = [sys.executable, EXAMPLES / "use_export.py", folder]
    assert subprocess.check_output(use_export, text=True).count("matches NumPy") == 2
    inputs = {"x": np.random.default_rng(0).random((4, 24), "float32")}
    onnx_models.assert_matches_onnxruntime(folder, model, inputs)
    assert [*site.temporary.iterdir(), *site.home.glob("tmp")] == []
    assert [each["id"] for each in site.json("jobs")["items"]] == [job["id"]]
