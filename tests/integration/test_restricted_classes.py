"""A job with an `isa` has a class of its own, and shares the devices of the class that it names."""

import pytest

from tests.support import kernels, rows
from tests.support.gpus import H100
from tests.support.program import matmul
from tunefleet.core import isas
from tunefleet_db.queries import fleet, jobs

OLDEST = kernels.HARDWARE.isas[0]


def offer(database, name, hardware=kernels.HARDWARE, **changes):
    with database.write() as session:
        fleet.register_device(session, name, hardware.model_copy(update=changes), "h", "cpu:0", [0])


def refusal(api, **fields):
    response = api.http.post("/v1/jobs", json={"workloads": [matmul(8, 8, 8)], **fields})
    assert response.status_code == 422, response.text
    return response.json()["detail"]


def test_its_work_counts_toward_the_devices_that_do_it(api, database):
    restricted = api.job(api.submit(matmul(8, 8, 8), isa=OLDEST, trials=10))
    urgent = api.job(api.submit(matmul(8, 8, 8), trials=5, priority=1))

    assert restricted["tasks"][0]["device_class"] == f"{rows.CLASS}@{OLDEST}"
    assert restricted["waiting_for"] == f"a measure worker of class {rows.CLASS}; none is running"
    assert api.get("/v1/devices")["items"][0]["backlog"] == 15
    backlogs = {k[1]: n for k, n in api.metrics().items() if k[0] == "tunefleet_backlog_trials"}
    assert backlogs == {rows.CLASS: 15}
    with database.read() as session:
        link_id = jobs.find(session, urgent["id"]).carrier.id
    rows.add_batch(database, link_id, [rows.trial("C")])
    with database.read() as session:
        assert jobs.ahead_of(session, jobs.find(session, restricted["id"])) == urgent["id"]


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_class_must_be_known_to_run_it(api, database):
    offer(database, "upgraded", isas=())
    offer(database, "gpu", H100)
    offer(database, "mixed", isas=isas.NAMES[:4])
    offer(database, "mixed", isas=isas.NAMES[:3])
    offer(database, "mixed", isas=isas.NAMES[:4])
    with database.write() as session:
        fleet.declare_classes(session, {"declared": "cpu"})

    assert "for a GPU" in refusal(api, device="gpu", isa=OLDEST)
    assert "mixed cannot run x86-64-v4" in refusal(api, device="mixed", isa="x86-64-v4")
    for name in ("declared", "upgraded"):
        assert "no worker has yet said" in refusal(api, device=name, isa=OLDEST)
    assert api.get("/v1/jobs")["items"] == []

    offer(database, "upgraded")
    api.submit(matmul(8, 8, 8), device="upgraded", isa=OLDEST)
