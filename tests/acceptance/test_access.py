"""What each scope allows, and what is kept of a token."""

import io
import json
import pickle
import zipfile

import numpy as np
import psycopg
import pytest

from tests.support import kernels
from tests.support.program import Cluster, holder_of, matmul

LOOKUP = {"op": "embedding", "params": {"n": 4, "vocab": 9, "dim": 16}}


def test_a_token_is_shown_once_stored_hashed_and_refused_once_revoked(cluster):
    site = cluster.site
    token = site.run("token", "create", "nightly ci", "--scope", "Code").stdout.strip()
    holder = Cluster(cluster.url, token, site)

    job = holder.tune({"tvmscript": kernels.elementwise("C[i] = A[i] * 11")}, trials=1)
    site.run("token", "revoke", "nightly ci")

    assert (job["state"], job["token_name"]) == ("succeeded", "nightly ci")
    assert holder.http.get("/v1/jobs").status_code == 401
    (listed,) = (t for t in site.json("token", "list")["items"] if t["name"] == "nightly ci")
    assert (listed["scopes"], bool(listed["revoked_at"])) == (["code"], True)
    with psycopg.connect(cluster.database_url) as connection:
        stored = connection.execute("SELECT * FROM tokens").fetchall()
    assert token not in f"{listed} {stored} {cluster.process.log.read_text()}"
    for name in ("nightly ci", "admin"):
        assert cluster.http.post("/v1/tokens", json={"name": name}).status_code == 409
    assert cluster.http.delete(f"/v1/tokens/{listed['id']}").status_code == 204
    assert cluster.http.delete("/v1/tokens/nobody").status_code == 404


@pytest.mark.parametrize("scope", ["read", "submit", "code"])
def test_every_route_that_changes_something_asks_for_its_scope(cluster, scope):
    holder, allowed = holder_of(cluster, scope), set()

    for path, methods in cluster.get("/openapi.json")["paths"].items():
        for method in methods:
            if holder.http.request(method, path).status_code != 403:
                allowed.add(f"{method} {path}")

    assert "get /v1/jobs" in allowed
    assert not {"get /v1/tokens", "get /v1/dump"} & allowed
    submitting = {
        "post /v1/jobs",
        "post /v1/uploads",
        "put /v1/uploads/{upload_id}",
        "put /v1/uploads/{upload_id}/pieces/{piece}",
        "post /v1/jobs/{job_id}/cancel",
        "post /v1/jobs/{job_id}/resume",
        "delete /v1/jobs/{job_id}",
    }
    changing = {route for route in allowed if not route.startswith("get ")}
    importing = {"post /v1/imports", "post /v1/rounds", "post /v1/loads"}
    expected = {"read": set(), "submit": submitting, "code": submitting | importing}
    assert changing == expected[scope]


def test_only_its_own_token_or_an_admin_cancels_or_deletes_a_job(cluster):
    owner, other = holder_of(cluster, "submit"), holder_of(cluster, "code")
    path = f"/v1/jobs/{owner.submit(matmul(16, 16, 301), trials=1000)}"

    refused = other.http.post(f"{path}/cancel")

    assert (refused.status_code, other.get(path)["finished_at"]) == (403, None)
    assert owner.name in refused.json()["detail"]
    assert owner.http.post(f"{path}/cancel").json()["state"] == "cancelled"
    assert [who.http.delete(path).status_code for who in (other, cluster)] == [403, 204]


def test_a_submit_token_gets_no_code_run(cluster, tmp_path):
    holder, mark = holder_of(cluster, "submit"), tmp_path / "ran"

    class Marker:
        def __reduce__(self):
            return mark.touch, ()

    def sampled(content):
        return LOOKUP | {"inputs": holder.http.post("/v1/uploads", content=content).json()["id"]}

    def npz(ids):
        stream = io.BytesIO()
        np.savez(stream, ids=ids)
        return stream.getvalue()

    disguised = io.BytesIO()
    with zipfile.ZipFile(disguised, "w") as archive:
        archive.writestr("ids", pickle.dumps(Marker()))
    script = {"tvmscript": f"open({str(mark)!r}, 'w')"}
    for workload, status, detail in [
        (script, 403, "'code' scope"),
        (LOOKUP | script, 422, "exactly one"),
        ({"ir_json": kernels.parse(**LOOKUP)[0].module_json}, 403, "'code' scope"),
        (LOOKUP | {"traces": [[[], []]]}, 403, "'code' scope"),
        (sampled(pickle.dumps(Marker())), 422, ".npz"),
        (sampled(npz(np.array([Marker()] * 4))), 422, ".npz"),
        (sampled(disguised.getvalue()), 422, ".npz"),
        (sampled(npz(np.array([0, 1, 2, -5]))), 422, "it is an index"),
        (LOOKUP | {"input_ranges": {"ids": [-5, 5]}}, 422, "it is an index"),
    ]:
        body = json.dumps({"workloads": [LOOKUP, workload]})
        response = holder.http.post("/v1/jobs", content=body)
        assert (response.status_code, detail in response.text) == (status, True), response.text
    assert not mark.exists()
    cluster.http.post("/v1/jobs", json={"workloads": [script]})
    assert mark.exists()
