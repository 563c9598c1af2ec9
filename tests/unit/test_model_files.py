"""Bad models are refused by cause, and weights are read where they lie."""

import hashlib
import io

import numpy as np
import onnx
import pytest

from tests.support import onnx_models
from tests.support.onnx_models import model
from tunefleet.errors import BadInput
from tunefleet.formats import job_files, onnx_files

OPEN = model("(float[batch,seq] x, float[batch,seq] z) => (float[batch,seq] y)", "y = Add (x, z)")


def test_every_unsupported_operator_is_listed():
    source = model("(float[3,3] x) => (float y)", "a = custom.Mystery (x) b = Celu (a) y = Det (b)")

    with pytest.raises(BadInput, match=r"unsupported operators: Det, custom\.Mystery;"):
        onnx_models.parse(source)
    with pytest.raises(BadInput, match="unsupported operators: Det;"):
        onnx_models.parse(model("(float[3,3] x) => (float y)", "y = Det (x)"))


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({}, "'x' has no size for 'batch', 'seq': give --shape x=1x128.*--shape z=1x128"),
        ({"dims": {"batch": 2}}, "'x' has no size for 'seq': give --shape x=2x128"),
        ({"dims": {"batch": "1,2", "seq": 4}}, "one value or a range for 'batch'"),
        ({"shapes": {"x": "4"}}, r"has the shape \[batch, seq\], which 4 does not fit"),
        ({"shapes": {"xx": "1x4"}}, "no input 'xx' .did you mean 'x'"),
        ({"shapes": {"x": "1x4", "z": "1x3"}}, "Add node .* the sizes 4 and 3"),
        ({"shapes": {"x": "1x4"}, "input_ranges": {"w": (0, 1)}}, "input_ranges names 'w'"),
    ],
)
def test_a_bad_shape_is_explained(workload, message):
    with pytest.raises(BadInput, match=message):
        onnx_models.parse(OPEN, **workload)


def test_one_shape_binds_the_inputs_that_share_its_dimensions_and_samples_are_used():
    stream = io.BytesIO()
    np.savez(stream, z=np.full((2, 5), 7.0))

    parsed = onnx_models.parse(OPEN, stream.getvalue(), shapes={"x": " 2 X 5"})

    inputs = onnx_models.inputs_of(parsed)
    assert (inputs["x"].shape, inputs["z"].dtype, set(inputs["z"].flat)) == ((2, 5), "float32", {7})


def test_a_file_cut_anywhere_is_called_truncated():
    whole = model("(float[2] x) => (float[2] y)", "y = Add (x, w)", w=(2,))
    del whole.opset_import[1:]
    content = whole.SerializeToString()

    for length in range(1, len(content)):
        with pytest.raises(BadInput, match=f"is truncated: it ends after {length} bytes"):
            onnx_models.parse(content[:length])
    with pytest.raises(BadInput, match="not an ONNX model"):
        onnx_models.parse(b"version 1 of a pointer to a large file\n")


@pytest.fixture
def split_model(tmp_path):
    path = tmp_path / "split.onnx"
    source = onnx_models.two_convolutions()
    onnx.save(source, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_the_client_sends_external_weights_beside_the_model(split_model):
    (workload,) = job_files.assemble([str(split_model)], {}).spec.workloads

    weights = split_model.with_name("weights.bin").read_bytes()
    assert workload.external_data == {"weights.bin": hashlib.sha256(weights).hexdigest()}
    assert workload.onnx == hashlib.sha256(split_model.read_bytes()).hexdigest()


@pytest.mark.parametrize("is_split", [False, True])
def test_large_weights_are_mapped_from_wherever_they_are(split_model, is_split):
    whole, external = onnx_models.two_convolutions(), onnx_files.external_files(split_model)
    if not is_split:
        onnx.save(whole, split_model)

    read = onnx_files.read_model(split_model, external, "model")

    weights = onnx_files.Weights(split_model.parent)
    assert read.ByteSize() < 1000
    for ours, theirs in zip(read.graph.initializer, whole.graph.initializer, strict=True):
        np.testing.assert_array_equal(
            weights[ours], onnx.numpy_helper.to_array(theirs), strict=True
        )


@pytest.mark.parametrize("location", ["../weights.bin", "{folder}/weights.bin", "link.bin"])
def test_the_client_sends_no_file_from_outside_the_models_folder(split_model, location):
    source, inner = onnx.load(split_model, load_external_data=False), split_model.parent / "inner"
    inner.mkdir()
    (inner / "link.bin").symlink_to(split_model.with_name("weights.bin"))
    for tensor in source.graph.initializer:
        tensor.external_data[0].value = location.format(folder=split_model.parent)
    (inner / "model.onnx").write_bytes(source.SerializeToString())

    with pytest.raises(BadInput, match="outside its folder"):
        onnx_files.external_files(inner / "model.onnx")


def test_a_hubs_cache_of_links_is_followed(split_model):
    (snapshot := split_model.parent / "snapshot").mkdir()
    for name in ("split.onnx", "weights.bin"):
        (snapshot / name).symlink_to(split_model.with_name(name))

    assert [*onnx_files.external_files(snapshot / "split.onnx")] == ["weights.bin"]


@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(b"short")])
def test_a_damaged_weights_file_is_named(split_model, damage):
    damage(split_model.with_name("weights.bin"))

    with pytest.raises(BadInput, match=r"'weights\.bin' is missing, truncated"):
        job_files.assemble([str(split_model)], {})


def test_a_server_follows_no_path_however_deep_it_lies(split_model, monkeypatch):
    monkeypatch.chdir(split_model.parent)
    outside = onnx.load(split_model, load_external_data=False).graph.initializer[0]
    branch = onnx.helper.make_graph(
        [onnx.helper.make_node("Constant", [], ["c"], value=outside)], "branch", [], []
    )
    nested = model("(bool x) => (float y)", "y = Identity (x)")
    nested.graph.node.append(onnx.helper.make_node("If", ["x"], ["c"], then_branch=branch))

    for content in (split_model.read_bytes(), nested.SerializeToString()):
        with pytest.raises(BadInput, match="its weights are in other files"):
            onnx_models.parse(content)
