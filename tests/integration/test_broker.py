"""The broker that is used is the one that was given, and one behind TLS is verified."""

import socket
import subprocess
from urllib.parse import quote

import pytest
import redis

from tests.support import servers
from tunefleet.errors import BadInput, Unreachable
from tunefleet.local.home import Home, Running
from tunefleet.service.broker import check_broker, create_app
from tunefleet.service.settings import Settings
from tunefleet_workers.doctor.cluster_checks import check_cluster


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The port of a Redis whose certificate is its own authority, and is only for localhost."""
    folder, port = tmp_path_factory.mktemp("tls"), servers.free_port()
    create = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*create.split(), *names], cwd=folder, check=True, capture_output=True)
    command = f"redis-server --bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    files = ["--tls-cert-file", "cert", "--tls-key-file", "key", "--save", ""]
    client = redis.Redis("127.0.0.1", port, ssl=True, ssl_cert_reqs="none", retry=None)
    with servers.Redis([*command.split(), *files], client.ping, port, cwd=folder):
        text = quote((folder / "cert").read_text(), safe="")
        yield {"port": port, "authority": f"ssl_ca_certs={folder / 'cert'}", "text": text}


@pytest.mark.parametrize(
    "place",
    [
        "localhost:{port}/1?{authority}",
        "localhost:{port}?ssl_ca_data={text}",
        "127.0.0.1:{port}?{authority}&ssl_check_hostname=false",
        "127.0.0.1:{port}?ssl_cert_reqs=none",
        "127.0.0.1:{port}?ssl_cert_reqs=CERT_NONE",
    ],
)
def test_an_authority_can_be_named_and_a_check_turned_off(tls, place):
    with create_app(f"rediss://{place.format(**tls)}").connection_for_write() as connection:
        assert connection.default_channel.client.ping()


@pytest.mark.parametrize("place", ["localhost:{port}", "127.0.0.1:{port}?{authority}"])
def test_an_unknown_authority_and_another_hosts_certificate_are_refused(tls, place):
    with pytest.raises(Unreachable, match=r"is not trusted.*ssl_ca_certs=FILE"):
        check_broker(create_app(f"rediss://{place.format(**tls)}"))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("ssl_cert_reqs=requierd", "did you mean 'required'"),
        ("ssl_ca_cert=file", "did you mean 'ssl_ca_certs'"),
        ("ssl_ca_certs=missing.pem", "missing.pem, cannot be read"),
    ],
)
def test_a_slip_in_an_option_never_turns_the_check_off(tls, option, cause):
    with pytest.raises(BadInput, match=cause):
        create_app(f"rediss://localhost:{tls['port']}?{option}")


def test_services_get_no_variable_that_would_override_a_setting(monkeypatch):
    foreign = {"CELERY_BROKER_WRITE_URL", "CELERY_LOADER", "FLOWER_UNAUTHENTICATED_API"}
    foreign |= {"PGHOSTADDR", "WEB_CONCURRENCY", "PROMETHEUS_MULTIPROC_DIR"}
    needed = {"PGPASSWORD", "SSL_CERT_FILE", "CXX"}
    for name in foreign | needed:
        monkeypatch.setenv(name, "theirs")

    assert Settings().as_environment().keys() & (foreign | needed) == needed


def brokers_found(settings):
    return [(f.status, f.detail) for f in check_cluster(settings) if f.check == "broker"]


def test_doctor_checks_the_running_clusters_broker_as_well_as_its_own(tmp_path, redis_url):
    settings = Settings(home=tmp_path, broker_url=redis_url)
    home = Home(settings)
    with socket.socket() as closed, home.exclusive():
        closed.bind(("127.0.0.1", 0))
        in_use = f"redis://127.0.0.1:{closed.getsockname()[1]}"
        home.announce(Running(url="", token="", database_url=settings.database, broker_url=in_use))

        own, theirs, difference = brokers_found(settings)

    assert (own[0], theirs[0], difference[0]) == ("ok", "failed", "warning")
    assert in_use in theirs[1]


def test_doctor_finds_a_broker_that_answers_but_is_full(tmp_path):
    with servers.redis() as server:
        redis.Redis.from_url(server.url).config_set("maxmemory", 1)

        ((status, detail),) = brokers_found(Settings(home=tmp_path, broker_url=server.url))

    assert (status, "takes no messages" in detail) == ("failed", True)
