import pytest

from tests.support.browser import chromium, new_page
from tests.support.program import Site
from tests.support.servers import PASSWORD


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, postgres, redis_url):
    """On PostgreSQL and Redis, with two build workers. Each test tunes shapes of its own."""
    site = Site(tmp_path_factory.mktemp("cluster"), build_memory_mb=600, run_memory_mb=300)
    url = postgres.create_database("cluster")
    with site.up("--database", url, "--broker", f"{redis_url}/0", "--build-workers", 2) as running:
        running.database_url = url
        yield running
        log = running.process.log.read_text()
        assert ("Traceback" not in log, PASSWORD not in log) == (True, True), log


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, cluster):
    with new_page(browser, cluster.url) as opened:
        yield opened
