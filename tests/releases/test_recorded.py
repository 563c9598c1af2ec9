"""The quick form of `make test-releases`, on what `record.py` saved of each release."""

import json
import lzma

import pytest

from tests.releases import RECORDED, RELEASES, dumps, stored, surface
from tests.support.program import Site
from tunefleet.protocol import queues
from tunefleet.service.settings import Settings
from tunefleet_scheduler.api.app import create_app


@pytest.mark.parametrize("commit", RELEASES)
def test_every_name_argument_flag_setting_route_and_field_is_still_there(commit):
    description = create_app(Settings(), None, "", "token").openapi()
    today = {*surface.of_package(), *surface.of_api(description)}

    assert set((RECORDED / commit / "surface.txt").read_text().splitlines()) - today == set()
    assert (queues.BUILD_TASK, queues.MEASURE_TASK) == ("tunefleet.build", "tunefleet.measure")


@pytest.mark.parametrize("commit", RELEASES)
def test_a_releases_database_opens_whole(commit, backend, empty_database, tmp_path):
    url = empty_database.url.set(drivername=backend).render_as_string(hide_password=False)
    dumps.restore(RECORDED / commit / f"{backend}.sql.xz", url)
    seen = json.loads(lzma.decompress((RECORDED / commit / f"{backend}.json.xz").read_bytes()))
    site = Site(tmp_path, database_url=url)

    stored.assert_migrates_whole(site, url)
    with site.api() as cluster:
        stored.assert_still_served(cluster, seen)
        # Its class is that of the machine which recorded it, so it cannot go on here.
        running = seen["running"]["id"]
        assert cluster.http.post(f"/v1/jobs/{running}/cancel").json()["state"] == "cancelled"
        assert (cluster.export(running) / "matmul.so").exists()
