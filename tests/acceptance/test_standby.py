"""A cluster whose PostgreSQL is a standby for a while."""

import json

import pytest

from tests.support import servers
from tests.support.program import Cluster, Site, matmul
from tests.support.waiting import wait_for


def refusal(cluster):
    answer = cluster.http.get("/readyz")
    return answer.status_code == 503 and "read-only; promote it" in answer.json()["detail"]


@pytest.mark.long
def test_up_waits_for_promotion_at_its_start_and_in_the_middle_of_a_job(tmp_path):
    port = servers.free_port()
    with servers.postgres() as postgres:
        site = Site(tmp_path, database_url=postgres.create_database("jobs"), admin_token="letmein")
        cluster = Cluster(f"http://127.0.0.1:{port}", "letmein", site)
        postgres.become_a_standby()
        with site.start("up", "--port", port) as up:

            def said(words):
                assert up.poll() is None, up.log.read_text()
                return words in up.log.read_text()

            wait_for(lambda: said("Waiting: the database is read-only"), "up to wait")
            assert cluster.http.get("/v1/jobs").status_code == 503
            assert cluster.http.get("/healthz").status_code == 200
            postgres.promote()
            wait_for(lambda: said("tunefleet is up"), "up to start")
            job_id = cluster.submit(matmul(32, 48, 40), trials=9999, batch_size=2)
            cluster.wait(job_id, until=lambda job: job["trials"])

            postgres.become_a_standby()

            wait_for(lambda: refusal(cluster), "the API to be unready")
            stalled = cluster.job(job_id)
            cancelling = cluster.http.post(f"/v1/jobs/{job_id}/cancel")
            findings = {f["check"]: f for f in site.json("doctor", status=1)["items"]}
            postgres.promote()
            job = cluster.wait(job_id, until=lambda job: job["trials"] > stalled["trials"] + 4)
            wait_for(cluster.is_ready, "the API")

    assert "the database is read-only" in stalled["waiting_for"]
    assert (cancelling.status_code, "read-only" in cancelling.json()["detail"]) == (503, True)
    assert [check for check, f in findings.items() if f["status"] == "failed"] == ["database"]
    assert "read-only" in findings["database"]["detail"]
    assert job["tasks"][0]["outcomes"]["ok"] == job["trials"]
    for words in ("Traceback", "restarting", servers.PASSWORD):
        assert words not in up.log.read_text() + json.dumps(findings)
