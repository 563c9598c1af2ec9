"""An API by itself, at and past its limits, and under generated requests."""

import json
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support import kernels
from tests.support.program import Site, matmul
from tunefleet.core import limits

FINE = matmul(3, 5, 7)
MIB = 1 << 20
MAX_JOBS = 3


@pytest.fixture(scope="module")
def api(tmp_path_factory, postgres):
    url = postgres.create_database("limits")
    site = Site(tmp_path_factory.mktemp("limits"), database_url=url, max_jobs=MAX_JOBS)
    site.run("migrate", "--declare", "cpu:absent")
    with site.api() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def without_jobs(api):
    for job in api.get("/v1/jobs", limit=1000)["items"]:
        api.http.post(f"/v1/jobs/{job['id']}/cancel")


@contextmanager
def memory_grows_by_under(api, limit_bytes):
    def peak():
        status = Path(f"/proc/{api.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    Path(f"/proc/{api.process.pid}/clear_refs").write_text("5")
    before = peak()
    yield
    assert peak() - before < limit_bytes


def streamed(size):
    return (bytes(MIB) for _ in range(size // MIB))


@pytest.mark.parametrize(
    ("method", "path", "limit"),
    [
        ("POST", "/v1/jobs", limits.MAX_JOB_BYTES),
        ("PUT", f"/v1/uploads/{'0' * 64}/pieces/{'0' * 64}", limits.PIECE_BYTES),
    ],
)
def test_a_body_past_the_limit_is_refused_with_memory_flat(api, method, path, limit):
    for headers in ({}, {"Content-Length": str(limit + MIB)}):
        with memory_grows_by_under(api, 16 * MIB):
            response = api.http.request(
                method, path, content=streamed(limit + MIB), headers=headers
            )

        assert response.status_code == 413
        assert f"{limit >> 20} MiB" in response.json()["detail"]


def test_an_upload_past_the_limit_is_refused_before_it_is_sent(api):
    size = limits.MAX_UPLOAD_BYTES + 1
    headers = {"Authorization": f"Bearer {api.token}", "Content-Length": str(size)}
    with closing(HTTPConnection(api.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/uploads", headers=headers)
        response = connection.getresponse()

        assert (response.status, f"{size >> 20} MiB" in response.read().decode()) == (413, True)


def test_an_upload_is_stored_without_being_held_in_memory(api):
    with memory_grows_by_under(api, 64 * MIB):
        response = api.http.post("/v1/uploads", content=streamed(192 * MIB))

    assert (response.status_code, response.json()["size"]) == (201, 192 * MIB)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("fields", "status", "detail"),
    [
        ({"workloads": [FINE] * 1001}, 422, "over 1000 workloads"),
        ({"workloads": [{}] * 1_000_000}, 413, "over 100,000 JSON objects"),
        ({"workloads": [[]] * 5_000_000}, 413, "square brackets"),
        (
            {"workloads": [FINE | {"traces": [[[["Split", nested(300), [], []]], []]]}]},
            422,
            "32 lev",
        ),
        ({"workloads": [matmul(2**20, 2**20, 1)]}, 422, "the limit is 8 GiB"),
        ({"trials": limits.MAX_TRIALS + 1}, 422, "trials: should be less"),
        ({"seconds": limits.MAX_SECONDS + 1}, 422, "seconds: should be less"),
        ({"target": "llvm -num-cores 2"}, 422, "give the job a 'device'"),
        ({"device": "llvm -mcpu=skylake-avx512"}, 422, "is a TVM target"),
        ({"device": "nvidia/nvidia-h100"}, 422, "is a TVM target"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_job_past_a_limit_or_with_a_target_is_told_so(api, fields, status, detail):
    with memory_grows_by_under(api, 48 * MIB):
        response = api.http.post("/v1/jobs", json={"workloads": [FINE]} | fields)

    assert response.status_code == status
    assert detail in response.json()["detail"]


def test_a_full_queue_refuses_new_jobs_until_one_ends(api):
    def post(key):
        return api.http.post(
            "/v1/jobs", json={"workloads": [FINE]}, headers={"Idempotency-Key": key}
        )

    accepted = [post(str(number)).json()["id"] for number in range(MAX_JOBS)]

    refused = post("late")

    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
    assert post("0").json()["id"] == accepted[0]
    api.http.post(f"/v1/jobs/{accepted[0]}/cancel")
    assert post("late").status_code == 201


def test_a_job_reads_the_same_however_it_was_written(api):
    script = kernels.elementwise("C[i] = A[i] + 1")
    pasted = "\ufeff" + "".join(f"  {line}  \r\n" for line in [*script.splitlines(), ""])
    untidy = {"op": " MatMul ", "params": {"m ": "3", "n": " 5", "k": 7.0}, "dtype": "FP32 "}
    body = {"workloads": [{"tvmscript": pasted}, untidy], "device": " LLVM", "trials": " 12 "}

    odd = api.http.post("/v1/jobs", content=json.dumps(body).encode("utf-8-sig")).json()

    plain = api.job(api.submit({"tvmscript": script}, FINE, trials=12))
    assert (odd.get("tasks"), odd.get("trial_budget")) == (plain["tasks"], 12), odd


@pytest.mark.long
def test_generated_requests_get_only_the_answers_that_are_described(api):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,"
    checks += "response_schema_conformance,ignored_auth"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {api.token}", "--checks", checks]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "15", "--seed", "0"]
    command += ["--generation-database", "none", "--suppress-health-check", "all"]

    done = subprocess.run(
        command, cwd=api.site.folder, env={"NO_PROXY": "*"}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\b\d{3,} generated", done.stdout), done.stdout
