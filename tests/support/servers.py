"""Real PostgreSQL and Redis, on free loopback ports. A missing server fails the test."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg
import redis as redis_client

from tests.support.waiting import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Postgres:
    port: int

    def url(self, name):
        return f"postgresql://tunefleet@127.0.0.1:{self.port}/{name}"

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
        server = Postgres(free_port())
        listen = ["-h", "127.0.0.1", "-p", str(server.port), "-k", "", "-F"]
        command = [programs / "postgres", "-D", "data", *listen]
        with serving(command, lambda: psycopg.connect(server.url("postgres")).close(), **account):
            yield server


@contextmanager
def redis():
    assert shutil.which("redis-server"), "Redis is not installed; run tests/install-services"
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with serving(command, redis_client.Redis("127.0.0.1", port).ping):
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def serving(command, probe, **options):
    def answers():
        assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
        try:
            probe()
        except (psycopg.OperationalError, redis_client.ConnectionError, httpx.HTTPError):
            return False
        return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as process:
        try:
            wait_for(answers, command[0])
            yield
        finally:
            process.send_signal(signal.SIGINT)
