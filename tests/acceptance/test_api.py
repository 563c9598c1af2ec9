"""Tokens, refusals, paging and idempotency."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import kernels
from tests.support.program import EXAMPLES, matmul
from tests.support.servers import free_port

SYMBOLIC = (EXAMPLES / "attention_scores.py").read_text()
FINE = matmul(3, 5, 7)


def job(*workloads, **fields):
    return json.dumps({"workloads": workloads, **fields})


def test_only_health_and_the_description_need_no_token(cluster):
    with httpx.Client(base_url=cluster.url, trust_env=False) as anonymous:
        paths = anonymous.get("/openapi.json").json()["paths"]
        for path, methods in paths.items():
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    status = anonymous.request(method, path, headers=headers).status_code
                    assert status == (200 if path in ("/healthz", "/readyz") else 401), path
    assert len(paths) > 8


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        (job({"op": "sofmax"}), "did you mean 'softmax'"),
        (job({"op": "matmul", "params": {"m": 1, "n": 1}}), "'k' is missing"),
        (job(matmul(1, -1, 1)), "'n' must be a positive whole number"),
        (job(FINE, {"tvmscript": "\n\ndef f(:"}), "workloads[1], line 3"),
        (job(FINE, {"tvmscript": SYMBOLIC}), "--dim seq=128"),
        (job({"tvmscript": SYMBOLIC, "dims": {"seq": 4, "sq": 4}}), "did you mean 'seq'"),
        (job({"tvmscript": "import ctypes; ctypes.string_at(0)"}), "SIGSEGV"),
        (job(FINE, device="cuda"), "no worker has ever offered the device 'cuda'"),
        (job(FINE, trails=1), "unknown field 'trails'"),
        (job(FINE, name="a\0b"), "control characters"),
        (job(FINE | {"inputs": "nothing"}), "POST /v1/uploads"),
        (job(), "workloads: list should have at least 1 item"),
        ('{"workloads": [', "line 1, column 16: not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "a job is an object"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_job_is_refused_and_leaves_no_trace(cluster, body, detail):
    before = cluster.get("/v1/jobs", limit=1)["items"]

    response = cluster.http.post("/v1/jobs", content=body)

    assert response.status_code == response.json()["status"] == 422
    assert response.headers["content-type"] == "application/problem+json"
    assert detail in response.json()["detail"]
    assert "Traceback" not in response.text
    assert [j["id"] for j in cluster.get("/v1/jobs", limit=1)["items"]] == [j["id"] for j in before]


def test_the_cli_exit_codes_name_the_kind_of_failure(cluster):
    site = cluster.site
    (site.folder / "broken.py").write_text(kernels.elementwise("C[i] = Q[i]"))

    assert "broken.py, line 6" in site.run("tune", "broken.py", status=2).stderr
    assert "no job 'a b'" in site.run("status", "a b", status=2).stderr
    assert "refused" in site.run("jobs", status=3, TUNEFLEET_TOKEN="wrong").stderr
    dead = f"http://127.0.0.1:{free_port()}"
    assert "does not answer" in site.run("--server", dead, "devices", status=3).stderr


def test_one_idempotency_key_makes_one_job(cluster):
    def post(body):
        return cluster.http.post("/v1/jobs", content=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as threads:
        responses = list(threads.map(post, [job(matmul(9, 16, 9), trials=3)] * 4))

    (job_id,) = {response.json()["id"] for response in responses}
    assert post(job(FINE)).status_code == 422
    cluster.wait(job_id)
    first = cluster.get(f"/v1/jobs/{job_id}/trials", limit=2)
    rest = cluster.get(f"/v1/jobs/{job_id}/trials", limit=2, cursor=first["next"])
    assert (first["items"] + rest["items"], rest["next"]) == (cluster.trials(job_id), None)


def test_devices_and_operators_are_listed(cluster):
    (device,) = cluster.site.json("devices")["items"]

    assert device["device_class"] == f"cpu-{kernels.HARDWARE.model}-{len(device['cores'])}c"
    assert device["target"]["mcpu"] == kernels.HARDWARE.target["mcpu"]
    assert "conv2d:h=56" in cluster.site.run("operators").stdout
