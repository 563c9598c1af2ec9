"""Real PostgreSQL and Redis, on free loopback ports. A missing server fails the test."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
import redis as redis_client

from tests.support.waiting import wait_for

PASSWORD = "never-to-be-shown"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, command, probe, port=None, **options):
        self.port, self._command, self._probe, self._options = port, command, probe, options

    def __enter__(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, **quiet, **self._options)
        try:
            wait_for(self._answers, self._command[0])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stop(signal.SIGINT)

    @contextmanager
    def crashed(self):
        """SIGQUIT is PostgreSQL's way to crash, and takes its other processes along."""
        self._stop(signal.SIGQUIT if isinstance(self, Postgres) else signal.SIGKILL)
        try:
            yield
        finally:
            self.__enter__()

    def _stop(self, number):
        self._process.send_signal(number)
        self._process.wait()

    def _answers(self):
        status = self._process.poll()
        assert status is None, f"{self._command[0]} exited with {status}"
        try:
            self._probe()
        except (psycopg.OperationalError, redis_client.ConnectionError, httpx.HTTPError):
            return False
        return True


class Postgres(Server):
    def url(self, name):
        return f"postgresql://tunefleet:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def create_database(self, name):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextmanager
def postgres():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    assert any(found), "PostgreSQL is not installed; run tests/install-services"
    programs = Path(next(filter(None, found))).resolve().parent
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        account = {"cwd": folder}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            account |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        options = ["--username=tunefleet", "--auth=trust", "--no-sync", "-E", "UTF8", "--locale=C"]
        initdb = [programs / "initdb", "-D", "data", *options]
        subprocess.run(initdb, check=True, capture_output=True, **account)
        port = free_port()
        listen = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        command = [programs / "postgres", "-D", "data", *listen]
        server = Postgres(
            command, lambda: psycopg.connect(server.url("postgres")).close(), port, **account
        )
        with server:
            yield server


def redis():
    assert shutil.which("redis-server"), "Redis is not installed; run tests/install-services"
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    client = redis_client.Redis("127.0.0.1", port, password=PASSWORD, retry=None)
    server = Server([*command, "--requirepass", PASSWORD], client.ping)
    server.url = f"redis://:{PASSWORD}@127.0.0.1:{port}"
    return server
