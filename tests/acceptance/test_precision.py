"""`--precision`, from the command to the library."""

import json

import numpy as np
import onnx

from tests.acceptance.test_models import upload
from tests.support import onnx_models
from tests.support.kernels import HARDWARE
from tunefleet.core.hardware import BFLOAT16_DOT
from tunefleet.core.tensors import norm_of_error, to_bfloat16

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


def test_int8_needs_samples_and_a_mix_stays_within_its_error_on_samples_that_it_never_saw(cluster):
    rng, site = np.random.default_rng(1), cluster.site
    source = onnx_models.model(
        "(float[48,128] x) => (float[48,96] y)",
        "[loud] a = MatMul (x, w0) [quiet] b = MatMul (x, w1) s = Mul (b, little) y = Add (a, s)",
        w0=(128, 96),
        w1=(128, 96),
        little=np.float32(0.05),
    )
    onnx.save(source, site.folder / "two.onnx")
    *samples, unseen = rng.uniform(-1, 1, (3, 48, 128)).astype("float32")
    for name, x in zip(("a", "b", "far"), (*samples, 30 * unseen), strict=True):
        np.savez(site.folder / f"{name}.npz", x=x)
    (exact,) = onnx_models.unoptimised(source).run(None, {"x": unseen})

    def tuned(out, *flags):
        done = site.run("tune", "two.onnx", "--trials", 6, "--out", out, "--inputs=a.npz", *flags)
        error = norm_of_error(onnx_models.runner_for(site.folder / out)(unseen)[0], exact)
        facts = json.loads((site.folder / out / "result.json").read_text())["model"]
        return done.stdout, error, facts, {x["node"]: x["precision"] for x in facts["layers"]}

    refused = site.run("tune", "two.onnx", "--precision", "int8", status=2)
    shown, error, _, layers = tuned("int8", "--precision=int8")
    assert "give --inputs" in refused.stderr
    assert "Model in int8: " in shown
    assert 1e-3 < error < 2e-2
    assert layers == {"loud": "int8", "quiet": "int8"}

    shown, error, facts, layers = tuned(
        "mix", "--inputs=b.npz", "--precision=auto", "--max-error=1e-3"
    )
    assert "of the 0.001 allowed" in shown
    assert max(error, facts["error"]) <= 1e-3
    assert layers["loud"] == "model"

    _, _, facts, layers = tuned("far", "--inputs=far.npz", "--precision=auto", "--max-error=0.02")
    assert facts["error"] <= 0.02
    assert "int8" not in layers.values()
