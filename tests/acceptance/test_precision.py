"""`--precision bf16`, from the command to the library."""

import json

import numpy as np
import onnx

from tests.acceptance.test_models import upload
from tests.support import onnx_models
from tests.support.kernels import HARDWARE
from tunefleet.core.hardware import BFLOAT16_DOT
from tunefleet.core.tensors import to_bfloat16

HAS_BFLOAT16 = BFLOAT16_DOT in HARDWARE.features


def test_a_model_is_rounded_only_when_asked_and_no_job_answers_for_another_precision(cluster):
    rng, site = np.random.default_rng(0), cluster.site
    x, w = (rng.uniform(-1, 1, shape).astype("float32") for shape in ((40, 127), (127, 80)))
    source = onnx_models.model("(float[40,127] x) => (float[40,80] y)", "y = MatMul (x, w)", w=w)
    onnx.save(source, site.folder / "layer.onnx")

    plain = site.run("tune", "layer.onnx", "--trials", 3, "--out", "plain")
    narrow = site.run("tune", "layer.onnx", "--trials", 3, "--out", "bf16", "--precision", "bf16")
    again = cluster.tune(upload(cluster, source), trials=3, precision="bf16")
    imported = site.run("import", "bf16", "--json")

    assert ("with --precision bf16" in plain.stdout) == HAS_BFLOAT16
    assert "with --precision bf16" not in narrow.stdout
    assert "Model in bfloat16: " in narrow.stdout
    assert ("lacks AVX512-BF16" in narrow.stdout) != HAS_BFLOAT16
    first, second = (
        json.loads((site.folder / name / "result.json").read_text()) for name in ("plain", "bf16")
    )
    facts = [(j["stop_reason"], j["model"]["precision"]) for j in (first, second, again)]
    assert facts == [("trials", "model"), ("trials", "bf16"), ("reused", "bf16")]
    assert first["model"]["relative_error"] < 1e-5 < 1e-3 < second["model"]["relative_error"] < 1e-2
    assert {trial["outcome"] for trial in cluster.trials(second["id"])} == {"ok"}
    assert json.loads(imported.stdout)["state"] == "succeeded"
    onnx_models.assert_matches_onnxruntime(site.folder / "plain", source, {"x": x})
    exact = to_bfloat16(x).astype("float64") @ to_bfloat16(w).astype("float64")
    for folder in (site.folder / "bf16", cluster.export(again["id"])):
        np.testing.assert_allclose(onnx_models.runner_for(folder)(x)[0], exact, rtol=0, atol=2e-5)
    assert "bfloat16" in (site.folder / "bf16" / "lowered.json").read_text()
