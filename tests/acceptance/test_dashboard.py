"""The dashboard and the report, in real Chromium."""

import json
import re
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import kernels, onnx_models
from tests.support.browser import figure, new_page, refusals, sign_in
from tests.support.program import holder_of, matmul
from tunefleet.protocol import access

HOSTILE = "</script><img src=x onerror=alert(1)> & $name"


def test_from_signing_in_to_a_kernel_its_export_and_its_report(browser, cluster, page, tmp_path):
    (link,) = re.findall(r"dashboard is at (\S+)", cluster.process.log.read_text())
    page.goto(link)
    page.get_by_role("link", name="New job").first.click()
    page.get_by_label("Operator", exact=True).select_option("dense")
    for label, value in {"m": "24", "n": "48", "k": "56", "Trials": "20", "Name": HOSTILE}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("relu").check()
    page.get_by_label("Seconds").fill("")
    page.get_by_role("button", name="Start tuning").click()

    expect(figure(page, "State")).to_have_text("succeeded")
    expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
    expect(page.locator(".chart").first.locator(".scatterlayer .point")).to_have_count(20)
    expect(page.get_by_role("table", name="Stages")).to_contain_text("Building")
    expect(page.get_by_role("table", name="Tasks")).to_contain_text(re.compile(r"% of (arit|memo)"))
    job = cluster.job(page.url.rpartition("/")[2])
    assert job["spec"]["workloads"][0]["params"] == {
        "m": 24,
        "n": 48,
        "k": 56,
        "bias": False,
        "relu": True,
    }
    assert "tf_" not in page.url

    page.get_by_role("link", name="dense").click()
    expect(page.get_by_label("Scheduled TIR", exact=True)).to_contain_text("@T.prim_func")
    expect(page.get_by_label("Trace as Python", exact=True)).to_contain_text("def apply_trace")
    expect(page.locator(".boxlayer .point").first).to_be_visible()
    page.go_back()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download export").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["id"] == job["id"]

    with new_page(browser, (tmp_path / "report.html").as_uri(), offline=True) as report:
        report.goto((tmp_path / "report.html").as_uri())
        expect(report.locator(".chart").first.locator(".scatterlayer .point")).to_have_count(20)
        expect(report.get_by_role("heading", level=1)).to_have_text(HOSTILE)
        expect(report.locator(".facts")).to_contain_text(job["tasks"][0]["device_class"])
        code = report.locator("#code").inner_text()
    cluster.site.python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{code}")

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    (made,) = (t for t in cluster.get("/v1/tokens")["items"] if t["name"] == job["token_name"])
    assert made["revoked_at"]


def test_a_job_is_found_watched_and_cancelled_by_keyboard(cluster, page):
    bad = [[["GetSBlock", [], [HOSTILE, "main"], ["b0"]]], []]
    job_id = cluster.submit(matmul(61, 62, 63, traces=[bad]), trials=100_000, name="by keyboard")
    sign_in(page, cluster)
    page.on("dialog", lambda dialog: dialog.accept())

    def press(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return
        raise AssertionError(f"Tab never reaches {name}")

    expect(page.get_by_role("link", name="by keyboard")).to_be_visible()
    press("by keyboard")
    page.keyboard.press("Enter")
    expect(page.get_by_text("1 × build_error")).to_be_visible()
    press("Cancel job")
    # The page is refreshed meanwhile, which must not take the focus away.
    expect(figure(page, "Trials")).not_to_have_text(figure(page, "Trials").inner_text())
    expect(figure(page, "Time left")).to_have_text(re.compile(r"\d"))
    page.keyboard.press("Enter")

    expect(figure(page, "State")).to_have_text("cancelled")
    assert cluster.job(job_id)["state"] == "cancelled"


@pytest.mark.long
def test_a_script_and_a_model_are_submitted_and_a_refusal_keeps_the_form(cluster, page, tmp_path):
    model = onnx_models.model("(float[n,10] x) => (float[n,10] y)", "y = Relu (x)")
    (tmp_path / "tiny.onnx").write_bytes(model.SerializeToString())
    sign_in(page, cluster)

    def start(source):
        page.goto(f"{cluster.url}/#/new")
        page.get_by_label(source).check()
        page.get_by_label("Trials").fill("1")

    start("A script")
    page.get_by_label("TVMScript").fill(f"raise ValueError({HOSTILE!r})")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.get_by_role("alert")).to_contain_text(f"line 1: ValueError: {HOSTILE}")
    assert refusals(page) == [422]
    page.get_by_label("TVMScript").fill(kernels.elementwise("C[i] = A[i] * 17", name="seventeen"))
    page.get_by_role("button", name="Start tuning").click()
    expect(figure(page, "State")).to_have_text("succeeded")

    start("A model")
    page.get_by_label("ONNX file").set_input_files(tmp_path / "tiny.onnx")
    page.get_by_label("n", exact=True).fill("3")
    page.get_by_role("button", name="Start tuning").click()
    expect(figure(page, "State")).to_have_text("succeeded")
    expect(page.get_by_text("The model matches onnxruntime")).to_be_visible()
    expect(page.get_by_role("table", name="Profile")).to_contain_text("Relu -> y")

    page.get_by_role("link", name="Database").click()
    page.get_by_role("searchbox").fill("SEVENTEEN 4096 float32")
    page.keyboard.press("Enter")
    expect(page.get_by_role("table", name="Records").get_by_role("link")).to_have_text(
        ["seventeen"]
    )
    page.get_by_role("searchbox").fill("seventeen float16")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing tuned so far matches")).to_be_visible()


def test_devices_themes_and_what_goes_wrong(cluster, page):
    holder = holder_of(cluster, "read")
    page.goto(f"{cluster.url}/#sign-in={access.new_ticket(cluster.token, now=0)}")
    expect(page.get_by_role("alert")).to_contain_text("That link has expired")
    sign_in(page, cluster, holder.token)

    page.get_by_role("link", name="Devices").click()
    expect(page.get_by_role("table", name="Devices")).to_contain_text(
        f"cpu-{kernels.HARDWARE.model}-1c"
    )
    expect(page.get_by_role("table", name="Classes")).to_contain_text("The shipped one")
    expect(page.get_by_role("link", name="Flower")).to_have_attribute("href", cluster.flower_url)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)

    page.goto(f"{cluster.url}/#/job/nothing")
    expect(page.get_by_role("alert")).to_contain_text("there is no job 'nothing'")
    cluster.http.delete(f"/v1/tokens/{holder.name}")
    page.get_by_role("link", name="Back to the jobs").click()
    expect(page.get_by_role("alert")).to_contain_text("Sign in again")
    assert refusals(page) == [401, 404, 401]


def test_a_kernel_has_one_time_its_own_files_and_a_trace_that_runs(cluster, page, tmp_path):
    first = cluster.tune(matmul(27, 28, 29), trials=2, name="tuned twice")
    cluster.tune(matmul(27, 28, 29), trials=8, reuse=False)
    sign_in(page, cluster)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    page.get_by_role("link", name="Database").click()
    page.get_by_role("searchbox").fill("m=27 tuned twice")
    page.keyboard.press("Enter")
    (record,) = cluster.get("/v1/records", search="m=27 k=29")["items"]
    expect(page.get_by_role("table", name="Records").get_by_role("link")).to_have_count(1)
    *_, time, speed_up, _ = page.get_by_role("cell").all_inner_texts()
    page.get_by_role("link", name="matmul").click()
    expect(figure(page, "Time")).to_have_text(time)
    expect(figure(page, "Speed-up vs default")).to_have_text(speed_up)

    for job in {first["id"], record["job"]} - {None}:
        assert cluster.http.delete(f"/v1/jobs/{job}").status_code == 204
    with page.expect_download() as download:
        page.get_by_role("button", name="Download this kernel").click()
    expect(page.get_by_role("status")).to_have_text("Downloaded")
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    a, b = np.ones((27, 29), "float32"), np.ones((29, 28), "float32")
    assert (kernels.run(kernels.load(tmp_path / "matmul.so"), a, b, a @ b * 0) == 29).all()
    ((_, (trace, *_)),) = map(json.loads, (tmp_path / "database_tuning_record.json").open())
    assert [step[0] for step in trace[0]] == [step[0] for step in record["trace"][0]]

    page.get_by_role("button", name="Copy the Trace as Python").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    (tmp_path / "pasted.py").write_text(page.evaluate("navigator.clipboard.readText()"))
    assert "T.prim_func" in cluster.site.python(tmp_path / "pasted.py")


def test_a_phone_with_a_wrong_clock_shows_every_state_and_time(browser, cluster):
    job = cluster.tune(matmul(17, 18, 19), trials=1, name="on a phone")
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}

    with new_page(browser, cluster.url, **phone) as page:
        page.clock.set_system_time("2001-01-01")
        sign_in(page, cluster)
        for address in ("?name=A+PHONE", "devices", "records?search=17x19", f"job/{job['id']}"):
            page.goto(f"{cluster.url}/#/{address}")
            expect(page.locator("td").first).to_be_visible()
            edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
            assert max(page.locator("td").evaluate_all(edges)) <= 390, address

        expect(page.get_by_text("It tunes the shapes 17×19, 19×18, 17×18")).to_be_visible()
        expect(page.get_by_text(re.compile(r"\b1 trial\."))).to_be_visible()
        expect(page.locator(".scatterlayer .point").first).to_be_attached()
        assert not page.locator(".chart").first.evaluate("plot => plot.layout.dragmode")
        running = cluster.submit(matmul(17, 18, 20), trials=100_000)
        page.goto(f"{cluster.url}/#/job/{running}")
        expect(figure(page, "Wall time")).to_have_text(re.compile(r"^[\d.]+ s$"))
        cluster.http.post(f"/v1/jobs/{running}/cancel")
        page.goto(f"{cluster.url}/#/job/")
        expect(page.get_by_role("heading", name="Jobs")).to_be_visible()


def test_a_link_replaces_a_reader_and_no_sign_out_is_pretended(cluster, page):
    def own_token():
        made = json.loads(page.evaluate("localStorage['tunefleet.sign-in']"))["made"]
        return next(t for t in cluster.get("/v1/tokens", limit=1000)["items"] if t["name"] == made)

    sign_in(page, cluster, holder_of(cluster, "read").token)
    with page.expect_response("**/v1/tokens"):
        page.goto(re.findall(r"dashboard is at (\S+)", cluster.process.log.read_text())[0])
    page.wait_for_url("**/#/")
    assert (token := own_token())["scopes"] == ["admin"]

    page.route("**/v1/tokens/*", lambda route: route.abort())
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("alert")).to_contain_text("You are still signed in")
    assert own_token() == token
    page.errors.remove("Failed to load resource: net::ERR_FAILED")


def test_the_apis_own_documentation_needs_no_other_host(cluster, page):
    page.goto(f"{cluster.url}/docs")

    expect(page.get_by_text("/v1/loads").first).to_be_visible()


def test_events_follow_a_job_to_its_end(cluster):
    job_id = cluster.submit(matmul(13, 14, 15), trials=4)

    with cluster.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        *events, last = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.read().decode())

    assert response.headers["content-type"].startswith("text/event-stream")
    assert ({kind for kind, _ in events}, last[0]) == ({"job"}, "end")
    assert json.loads(events[-1][1]) == cluster.job(job_id)
