"""What can be told of the Compose stack without Docker. `make test-compose` runs it."""

import json
import re

import pytest
import yaml

from tests.support.deployment import CHART, ROOT, parse_command
from tunefleet.service.settings import PREFIX, Settings

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
OURS = {name: s for name, s in SERVICES.items() if name not in ("postgres", "redis")}
ONE_SHOT = ("secrets", "migrate")


def test_every_variable_in_the_deployment_files_is_a_setting():
    paths = [ROOT / "Dockerfile", *ROOT.glob("docker-compose*.yml"), *CHART.rglob("*.*")]

    named = {name for path in paths for name in re.findall(rf"{PREFIX}(\w+)", path.read_text())}

    assert len(named) > 10
    assert named <= {name.upper() for name in Settings.model_fields}


def test_the_program_takes_every_command():
    (default,) = re.findall(r"^CMD (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)

    for command in (json.loads(default), *(service["command"] for service in OURS.values())):
        parse_command(command)

    with pytest.raises(Exception, match="--devise"):
        parse_command(["tunefleet", "worker", "measure", "--devise", "cpu"])


def test_only_the_api_and_flower_are_published_and_on_loopback():
    published = {
        name: [re.sub(r"\$\{\w+:-(.*?)\}", r"\1", port) for port in service["ports"]]
        for name, service in SERVICES.items()
        if "ports" in service
    }

    assert published == {"api": ["127.0.0.1:8000:8000"], "flower": ["127.0.0.1:5555:5555"]}


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_has_an_init_and_is_checked_and_restarted(name):
    service = SERVICES[name]

    assert service["init"]
    assert ("healthcheck" in service) == ("restart" in service) == (name not in ONE_SHOT)
    assert ("profiles" in service) == name.endswith("-cuda")


def test_all_who_use_the_cores_share_one_lock_and_no_image_is_pulled():
    for name, service in OURS.items():
        assert service["pull_policy"] in ("never", "build")
        if name not in ONE_SHOT:
            assert f"locks:{service['environment']['TUNEFLEET_LOCK_DIR']}" in service["volumes"]


def test_every_service_can_be_given_the_blob_store():
    names = [PREFIX + name.upper() for name in Settings.model_fields if name.startswith("blob_")]

    assert re.search(r"--owner tunefleet .* /blobs", (ROOT / "Dockerfile").read_text())
    for service in (OURS[name] for name in OURS.keys() - ONE_SHOT):
        assert [service["environment"][name] for name in names] == [f"${{{n}:-}}" for n in names]
        assert "blobs:/blobs" in service["volumes"]
