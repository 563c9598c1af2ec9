"""Names, filters and searches, and jobs that go on from others."""

import pytest
from sqlalchemy import update

from tests.support import rows
from tests.support.program import holder_of, matmul
from tunefleet.protocol.spec import parse_job
from tunefleet_db.tables import Job


def names(api, path, **query):
    return [each["name"] for each in api.get(path, **query)["items"]]


def test_jobs_are_named_by_their_shapes_and_filtered(api):
    holder = holder_of(api, "submit")
    api.submit("matmul:m=8,n=16,k=4")
    api.http.post(f"/v1/jobs/{holder.submit(matmul(8, 8, 8), name='100% Nightly')}/cancel")

    assert names(api, "/v1/jobs") == ["100% Nightly", "matmul:m=8,n=16,k=4"]
    for query in ({"name": "nightly"}, {"name": "%"}, {"state": "cancelled"}):
        assert names(api, "/v1/jobs", **query) == ["100% Nightly"]
    assert names(api, "/v1/jobs", token=holder.name) == ["100% Nightly"]
    assert names(api, "/v1/jobs", token=holder.name, state="queued") == []
    assert api.http.get("/v1/jobs?state=done").status_code == 422


def test_a_search_matches_whole_sizes_settings_and_the_names_of_jobs(api, database):
    for job_id, name, n in (("square", "first", 128), ("wide", "Friday's run", 1280)):
        link = rows.add_job(database, job_id, operator := f"matmul:m=128,n={n},k=64")
        rows.measure(database, link, [rows.trial("C")], lambda _, n: rows.timed(n, 1e-3))
        with database.write() as session:
            spec = parse_job({"workloads": [operator]})
            session.execute(update(Job).filter_by(id=job_id).values(name=name, spec=spec))

    def found(search):
        return {each["job"] for each in api.get("/v1/records", search=search)["items"]}

    assert found("128x128") == found("128 × 128") == found("n = 128") == {"square"}
    assert found("m=128") == found("64") == found("float32") == {"square", "wide"}
    assert found("friday") == found("1280") == {"wide"}
    assert found("4") == found("m=12") == found("friday 128x128") == set()


def test_a_job_goes_on_by_the_stated_amount_once_it_has_ended(api):
    first = api.submit(matmul(8, 8, 8, trials=2), seconds=5, name="nightly")

    def resume(**more):
        return api.http.post(f"/v1/jobs/{first}/resume", json=more)

    assert resume(trials=4).status_code == 409
    api.http.post(f"/v1/jobs/{first}/cancel")
    assert "say how much more" in resume().json()["detail"]
    second = resume(trials=4).json()

    assert (second["name"], second["trial_budget"]) == ("nightly", 4)
    assert (second["spec"]["seconds"], second["spec"]["reuse"]) == (None, False)
    assert second["tasks"][0]["id"] == api.job(first)["tasks"][0]["id"]


@pytest.mark.parametrize(
    ("job", "field"),
    [
        ({"workloads": [matmul(8, 8, 8)], "seconds": -1}, "seconds"),
        ({"workloads": [matmul(8, "many", 8)]}, "params.n"),
        ({"workloads": [{"tvmscript": "x = ("}]}, "tvmscript"),
    ],
)
def test_a_refusal_names_its_field_as_data(api, job, field):
    (error,) = api.http.post("/v1/jobs", json=job).json()["errors"]

    assert error["field"].removeprefix("workloads[0].") == field
