import gc
import os

import pytest
from hypothesis import settings

# Kernels run in this process too, and TVM would otherwise narrow the affinity that servers inherit.
os.environ["TVM_BIND_THREADS"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests start hundreds of processes. Each would compile the source, and spin NumPy's threads.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# With TVM imported, each collection has very many objects to look at.
gc.set_threshold(50_000)
for name in [name for name in os.environ if name.startswith(("TUNEFLEET_", "AWS_"))]:
    del os.environ[name]

import numpy as np

from tests.support import databases, servers
from tests.support.api import serving
from tests.support.program import Site
from tests.support.seaweed import serving_objects
from tunefleet.host import gpus
from tunefleet.service.children.nursery import Nursery

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster, a GPU or a module's processes stay on one worker."""
    for item in items:
        if "cluster" in item.fixturenames or item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("shared"))
        elif item.path.parent.name != "unit":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session")
def real_gpu():
    try:
        return gpus.find_gpus()[0]
    except gpus.NoGpu as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="module", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory):
    from tests.support.gpus import GpuBench

    gpu = request.getfixturevalue("real_gpu") if request.param == "real" else None
    with GpuBench(tmp_path_factory.mktemp("gpu"), gpu) as bench:
        yield bench


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_url():
    with servers.redis() as server:
        yield server.url


@pytest.fixture(scope="session")
def seaweed():
    with serving_objects() as server:
        yield server


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def templates(request, tmp_path_factory):
    return databases.Templates(
        tmp_path_factory.mktemp("databases"), lambda: request.getfixturevalue("postgres")
    )


@pytest.fixture
def empty_database(backend, templates):
    with templates.empty(backend) as database:
        yield database


@pytest.fixture
def database(backend, templates):
    with templates.migrated(backend) as database:
        yield database


@pytest.fixture
def api(database, nursery, site):
    with serving(database, nursery, site) as running:
        yield running


@pytest.fixture(scope="session")
def nursery():
    modules = [
        "tunefleet.compiler.workloads",
        "tunefleet.compiler.export",
        "tunefleet.compiler.build",
        "tunefleet_workers.measure.runner.kernel_steps",
    ]
    with Nursery(modules) as running:
        yield running.address


@pytest.fixture(autouse=True)
def _same_draws(request):
    """What a test draws from its module's generator must not depend on which tests ran before."""
    if isinstance(rng := getattr(request.module, "RNG", None), np.random.Generator):
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(autouse=True)
def _unpinned():
    """`start_thread_pool` pins its caller, and the servers of later tests would inherit that."""
    cores = os.sched_getaffinity(0)
    yield
    os.sched_setaffinity(0, cores)
