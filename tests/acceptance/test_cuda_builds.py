"""GPUs as devices, on a host with none. Rows stand in for their workers, so nothing is timed."""

import re

import pytest
from sqlalchemy import select

from tests.support import gpus
from tests.support.program import Site, matmul
from tests.support.waiting import wait_for
from tunefleet.protocol import queues
from tunefleet.protocol.operator_strings import read_operator
from tunefleet_db.engine import Database
from tunefleet_db.queries import fleet, trials, workers
from tunefleet_db.tables import Batch, Link, Measurement, Trial, Worker

H100, A100 = gpus.H100.class_name, gpus.A100.class_name


def offer(cluster, *models):
    with cluster.database.write() as session:
        for hardware in models:
            name = hardware.class_name
            device = fleet.register_device(session, name, hardware, "rack", f"cuda:{name}", [])
            worker = Worker(id=name, stage="measure", slots=1, host="rack", pid=1)
            worker.queues, worker.device_id = [queues.measure_queue(name)], device.id
            workers.beat(session, worker, 3600)


@pytest.fixture(scope="module")
def rack(tmp_path_factory):
    """A real CPU device, and a builder with no CUDA compiler."""
    site = Site(tmp_path_factory.mktemp("rack"))
    with site.up("--devices", "cpu") as cluster:
        cluster.database = Database(site.sqlite_url, pooled=False)
        offer(cluster, gpus.H100, gpus.A100)
        yield cluster


def built(cluster, job_id):
    """The library of each trial that the search proposed, once all have been through a builder."""
    with cluster.database.read() as session:
        query = select(Trial).join(Link, Link.id == Trial.link_id).where(Link.job_id == job_id)
        found = session.scalars(query.where(Trial.origin == "search")).all()
        if found and all(trial.binary_blob or trial.outcome for trial in found):
            return [trials.library_of(session, trial) for trial in found if trial.binary_blob]
    return None


def queues_holding(cluster, job_id):
    return {
        message.parent.name.removeprefix("queue-")
        for message in cluster.site.home.glob("broker*/**/queue-measure.*/*")
        if job_id in message.read_text()
    }


def test_cuda_batches_wait_for_a_builder_with_a_compiler_and_reach_only_their_class(rack):
    job_id = rack.submit(matmul(64, 64, 64), device=A100, trials=2)
    waiting = rack.wait(job_id, until=lambda job: job["waiting_for"])["waiting_for"]
    assert "CUDA" in waiting

    with rack.site.start("worker", "build", TUNEFLEET_CUDA_COMPILER="nvrtc"):
        libraries = wait_for(lambda: built(rack, job_id), "the first batch", 120)
    # The CPU's worker has emptied its own queue by the time that this ends.
    on_cpu = rack.tune(matmul(64, 64, 64), trials=2)

    assert on_cpu["state"] == "succeeded"
    assert {gpus.architecture_of(library) for library in libraries} == {"sm_80"}
    assert queues_holding(rack, job_id) == {queues.measure_queue(A100)}
    with rack.database.read() as session:
        links = select(Link.id).filter_by(job_id=job_id)
        batches = session.scalars(select(Batch).where(Batch.link_id.in_(links))).all()
        assert {(batch.stage, batch.worker_id) for batch in batches} == {("measure", None)}
        ours = select(Trial.id).where(Trial.link_id.in_(links))
        assert not session.scalars(select(Measurement).where(Measurement.trial_id.in_(ours))).all()
    assert rack.job(job_id)["tasks"][0]["best_latency_s"] is None
    rack.http.post(f"/v1/jobs/{job_id}/cancel")


def test_cuda_alone_is_refused_with_the_choices_where_there_are_several(rack):
    refused = rack.site.run("submit", "softmax:m=8,n=8", "--device", "cuda", status=2).stderr

    assert f"choose from {A100}, {H100}" in refused


@pytest.mark.parametrize(
    "compiler", ["nvrtc", pytest.param("nvcc", marks=[gpus.needs_nvcc, pytest.mark.long])]
)
def test_search_and_the_build_task_give_cubins_for_an_h100(rack, compiler, tmp_path):
    size, count = {"nvrtc": (1024, 2), "nvcc": (512, 1)}[compiler]
    operators = {
        "matmul": f"matmul:m={size},n=1024,k=1024",
        "convolution": f"conv2d:h=28,w=28,ci=64,co={size // 8},kh=3,kw=3,padding=1",
        "softmax": f"softmax:m={size},n=1024",
        "tensor cores": f"matmul:m={size},n=1024,k=1024,dtype=float16",
    }
    listings = {}

    with rack.site.start("worker", "build", TUNEFLEET_CUDA_COMPILER=compiler):
        for name, text in operators.items():
            job_id = rack.submit(
                read_operator(text), device=H100, trials=count, build_timeout_s=120
            )
            libraries = wait_for(lambda job=job_id: built(rack, job), name, 240)
            rack.http.post(f"/v1/jobs/{job_id}/cancel")
            assert [gpus.architecture_of(library) for library in libraries] == ["sm_90a"] * count
            assert not any(b"__global__" in library.content for library in libraries)
            listings[name] = gpus.disassemble(libraries[0])

    assert re.search("HG?MMA", listings["tensor cores"])
    assert not re.search("HG?MMA", listings["matmul"])
    for name in ("matmul", "convolution"):
        assert all(instruction in listings[name] for instruction in ("FFMA", "LDS", "BAR.SYNC"))
    assert all(instruction in listings["softmax"] for instruction in ("MUFU.EX2", "SHFL"))
