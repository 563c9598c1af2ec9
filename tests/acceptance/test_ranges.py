"""A range of sizes gives one result, which is right at sizes that its job never saw."""

import json

import numpy as np
import onnx
import pytest
import tvm

from tests.support import kernels, onnx_models
from tests.support.program import EXAMPLES

RNG = np.random.default_rng(0)


def run(library, shape, *inputs):
    result = tvm.runtime.tensor(np.full(shape, np.nan, "float32"))
    library["main"](*map(tvm.runtime.tensor, inputs), result)
    return result.numpy()


def floats(*shape):
    return RNG.normal(size=shape).astype("float32")


def test_an_operator_gives_one_library_for_its_ranges(cluster):
    site, arguments = cluster.site, ("matmul:m=1..70,n=40", "--dim", "k=0..50", "--trials", 4)

    job = site.json("tune", *arguments, "--out", "ranged")

    folder = site.folder / "ranged"
    assert [task["file"] for task in job["tasks"]] == ["matmul.so"] * 2
    assert [path.name for path in folder.glob("*.so")] == ["matmul.so"]
    assert json.loads((folder / "result.json").read_text())["ranges"] == {
        "m": {"min": 1, "max": 70},
        "k": {"min": 0, "max": 50},
    }
    library = kernels.load(folder / "matmul.so")
    for m, k in ((1, 1), (70, 50), (2, 0), (37, 13), (8, 49)):
        a, b = floats(m, k), floats(k, 40)
        np.testing.assert_allclose(run(library, (m, 40), a, b), a @ b, atol=1e-4)
    with pytest.raises(ValueError, match=r"'m' is outside 1\.\.70"):
        run(library, (71, 40), floats(71, 3), floats(3, 40))


@pytest.mark.parametrize(
    ("workloads", "message"),
    [
        ([{"op": "softmax", "params": {"m": "1..9", "n": 8}, "constants": ["X"]}], "'constants'"),
        ([{"op": "softmax", "params": {"m": "1..9", "n": n}} for n in (8, 9)], "job of its own"),
        ([{"op": "softmax", "params": {"m": "9..1", "n": 8}}], "the smaller size first"),
        ([{"op": "rms_norm", "params": {"m": 2, "n": "1..9"}}], "'n' must be a positive whole"),
        ([{"op": "softmax", "dims": {"m": "1..9", "n": [8, 9]}}], "one size or a range"),
    ],
)
def test_what_does_not_go_with_a_range_is_refused(cluster, workloads, message):
    response = cluster.http.post("/v1/jobs", json={"workloads": workloads})

    assert (response.status_code, message in response.text) == (422, True), response.text


def language_model():
    """As onnxruntime-genai writes one."""
    cache, angles = "float[B,1,P,16]", np.arange(64)[:, None] * 0.5 ** np.arange(8)
    return onnx_models.model(
        f"""(int64[B,N] input_ids, int64[B,T] attention_mask, {cache} key, {cache} value)
        => (float[B,N,50] logits, float[B,1,T,16] keys, float[B,1,T,16] values)""",
        """
        counts = ReduceSum <keepdims = 0> (attention_mask, one)
        wide_lasts = Sub (counts, one)
        lasts = Cast <to = 6> (wide_lasts)
        shape = Shape <start = 1> (attention_mask)
        total = Cast <to = 6> (shape)
        embedded = Gather (table, input_ids)
        projected = MatMul (embedded, w)
        mixed, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (projected, , , key, value, lasts, total, cosines, sines)
        normal = com.microsoft.SkipSimplifiedLayerNormalization (mixed, embedded, gamma)
        logits = MatMul (normal, head)
        """,
        **{"table": floats(50, 32) / 4, "w": floats(32, 64), "gamma": (32,), "head": (32, 50)},
        **{"cosines": np.cos(angles, dtype="f"), "sines": np.sin(angles, dtype="f")},
        one=np.array([1]),
    )


def test_the_example_generates_onnxruntimes_tokens_with_the_cache_in_place(cluster):
    site, source, prompt = cluster.site, language_model(), [3, 41, 7, 19, 2]
    onnx.save(source, site.folder / "decoder.onnx")
    dims = [f"--dim={each}" for each in ("B=1", "N=1..16", "P=0..47", "T=1..48")]

    site.run("tune", "decoder.onnx", *dims, "--trials", 4, "--out", "decoder")

    reference, expected, new = onnx_models.unoptimised(source), [], prompt
    key = value = np.zeros((1, 1, 0, 16), "float32")
    for _ in range(40):
        mask = np.ones((1, key.shape[2] + len(new)), "int64")
        feed = {"input_ids": np.array([new]), "attention_mask": mask, "key": key, "value": value}
        logits, key, value = reference.run(None, feed)
        expected += (new := [int(logits[0, -1].argmax())])
    printed = site.python(EXAMPLES / "generate.py", "decoder", 40, *prompt)
    assert ([*map(int, printed.split())], len(set(expected)) > 5) == (expected, True)
    model = json.loads((site.folder / "decoder" / "result.json").read_text())["model"]
    assert (model["file"], model["inputs"][0]["shape"]) == (None, [1, {"min": 1, "max": 16}])
