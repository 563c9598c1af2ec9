"""Recovering from mistakes in the dashboard's form, in real Chromium."""

import os

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import kernels, onnx_models
from tests.support.browser import figure, refusals, sign_in


@pytest.fixture
def form(cluster, page):
    sign_in(page, cluster)
    page.goto(f"{cluster.url}/#/new")
    page.get_by_label("Trials").fill("1")
    return page


def start(form):
    form.get_by_role("button", name="Start tuning").click()


def assert_refused(form, label, cause):
    start(form)
    field = form.get_by_label(label, exact=True)
    expect(form.get_by_role("alert")).to_contain_text(cause)
    expect(field).to_have_attribute("aria-invalid", "true")
    expect(field).to_be_focused()
    assert not any(word in form.get_by_role("alert").inner_text() for word in ("--", "workloads["))


def submitted(form, cluster):
    expect(figure(form, "State")).to_be_visible()
    job_id = form.url.rpartition("/")[2]
    cluster.http.post(f"/v1/jobs/{job_id}/cancel")
    return cluster.job(job_id)["spec"]


def test_a_model_asks_for_each_open_size_and_marks_what_is_wrong(cluster, form, tmp_path):
    model = onnx_models.model("(float[n,6] x) => (float[n,6] y)", "y = MatMul (x, w)", w=(6, 6))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch size"
    path, uploads = tmp_path / "spaced.onnx", []
    form.on("request", lambda request: request.url.endswith("/uploads") and uploads.append(request))
    form.get_by_label("A model").check()

    with path.open("wb") as file:
        file.truncate(cluster.get("/v1/cluster")["limits"]["upload"] + 1)
    form.get_by_label("ONNX file").set_input_files(path)
    assert_refused(form, "ONNX file", "and the limit is")
    assert uploads == []

    path.write_bytes(model.SerializeToString())
    assert_refused(form, "ONNX file", "has changed or moved since it was chosen")
    form.get_by_label("ONNX file").set_input_files(path)
    form.get_by_label("batch size").fill("4 16")
    assert_refused(form, "batch size", "Write one size or one range")
    form.get_by_label("batch size").fill("1..4")
    form.get_by_label("Precision").select_option("int8")
    assert_refused(form, "Sample inputs", "samples of your data")
    np.savez(tmp_path / "sample.npz", x=np.random.default_rng(0).random((3, 6), "float32"))
    form.get_by_label("Sample inputs").set_input_files(tmp_path / "sample.npz")
    start(form)

    spec = submitted(form, cluster)
    assert (spec["precision"], list(spec["workloads"][0]["dims"])) == ("int8", ["batch size"])
    assert refusals(form) == [422]


def test_a_repaired_script_is_read_again_and_nothing_typed_is_lost(cluster, form, tmp_path):
    script, plugin = tmp_path / "kernel.py", tmp_path / "broken.py"
    script.write_text("not yet")
    plugin.write_text("raise OSError('no such library')")
    form.get_by_label("A script").check()
    form.get_by_label("Or open a file").set_input_files(script)
    expect(form.get_by_label("TVMScript")).to_have_value("not yet")
    script.write_text(repaired := kernels.elementwise("C[i] = A[i] * 19"))
    os.utime(script, (0, 0))
    form.get_by_label("Or open a file").set_input_files(script)
    expect(form.get_by_label("TVMScript")).to_have_value(repaired)

    form.get_by_label("Dimensions").fill("seq=4 seq=16")
    assert_refused(form, "Dimensions", "write seq=4,16")
    form.get_by_label("Dimensions").fill("")
    form.get_by_label("Name", exact=True).fill("kept")
    form.get_by_label("Plugins").set_input_files(plugin)
    assert_refused(form, "Plugins", "no such library")
    form.get_by_role("link", name="Devices").click()
    form.go_back()
    expect(form.get_by_text("broken.py Remove")).to_be_visible()
    form.reload()
    start(form)

    spec = submitted(form, cluster)
    assert (spec["name"], spec["workloads"][0]["tvmscript"]) == ("kept", repaired)


def test_a_refusal_follows_the_reader_and_a_lost_answer_makes_one_job(cluster, form):
    def leave_first(route):
        form.get_by_role("link", name="Devices").click()
        expect(form.get_by_role("heading", name="Devices")).to_be_visible()
        route.continue_()

    form.get_by_label("Name", exact=True).fill("sent twice")
    form.get_by_label("m", exact=True).fill("many")
    form.route("**/v1/jobs", leave_first, times=1)
    start(form)
    expect(form.get_by_role("alert")).to_contain_text("m: It must be")
    form.get_by_role("link", name="Back to the form").click()
    expect(form.get_by_label("m", exact=True)).to_have_attribute("aria-invalid", "true")
    assert refusals(form) == [422]

    for size in "mnk":
        form.get_by_label(size, exact=True).fill("23")
    form.route("**/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    start(form)
    expect(form.get_by_role("alert")).to_contain_text("the server does not answer")
    start(form)

    submitted(form, cluster)
    assert len(cluster.get("/v1/jobs", name="sent twice")["items"]) == 1
    form.errors.remove("Failed to load resource: net::ERR_FAILED")
