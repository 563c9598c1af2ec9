"""Real PostgreSQL and Redis, on free loopback ports. A missing server fails the test.

The scale benchmark starts its servers here too, which is why this file has types.
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx
import psycopg
import redis as redis_client

from tests.support.waiting import wait_for
from tunefleet.local import stack_secrets

PASSWORD = "never-to-be-shown"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    def __init__(
        self,
        command: Sequence[str | Path],
        probe: Callable[[], object],
        port: int | None = None,
        **options: Any,
    ) -> None:
        self.port, self._command, self._probe, self._options = port, command, probe, options

    def __enter__(self) -> Self:
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, **quiet, **self._options)
        try:
            wait_for(self._answers, str(self._command[0]))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGINT)

    @property
    def pid(self) -> int:
        return self._process.pid

    @contextmanager
    def crashed(self) -> Iterator[None]:
        """SIGQUIT is PostgreSQL's way to crash, and takes its other processes along."""
        self.stop(signal.SIGQUIT if isinstance(self, Postgres) else signal.SIGKILL)
        try:
            yield
        finally:
            self.__enter__()

    def stop(self, number: int) -> None:
        self._process.send_signal(number)
        self._process.wait()

    def _answers(self) -> bool:
        status = self._process.poll()
        assert status is None, f"{self._command[0]} exited with {status}"
        try:
            self._probe()
        except (psycopg.OperationalError, redis_client.ConnectionError, httpx.HTTPError):
            return False
        return True


class Postgres(Server):
    def url(self, name: str) -> str:
        return f"postgresql://tunefleet:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def create_database(self, name: str, template: str | None = None) -> str:
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template or 'template1'}")
        return self.url(name)

    def become_a_standby(self) -> None:
        with self.crashed():
            Path(self._options["cwd"], "data", "standby.signal").touch()

    def promote(self) -> None:
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute("SELECT pg_promote()")


class Redis(Server):
    @property
    def url(self) -> str:
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}"


def postgres_programs() -> Path:
    found: list[str | Path | None] = [
        shutil.which("initdb"),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
    ]
    assert any(found), "PostgreSQL is not installed; run tests/install-services"
    return Path(next(filter(None, found))).resolve().parent


@contextmanager
def postgres(durable: bool = False) -> Iterator[Postgres]:
    programs = postgres_programs()
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        account = account_in(folder)
        options = ["--username=tunefleet", "--auth=trust", "--no-sync", "-E", "UTF8", "--locale=C"]
        initdb = [str(programs / "initdb"), "-D", "data", *options]
        subprocess.run(initdb, check=True, capture_output=True, **account)
        port = free_port()
        listen = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-c", f"fsync={durable}"]
        command = [str(programs / "postgres"), "-D", "data", *listen]
        server: Postgres = Postgres(
            command, lambda: psycopg.connect(server.url("postgres")).close(), port, **account
        )
        with server:
            yield server


@contextmanager
def pgbouncer(behind: Postgres, server_connections: int | None = None) -> Iterator[Postgres]:
    """In transaction mode, with the settings that the Compose stack has."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "PgBouncer is not installed; run tests/install-services"
    with tempfile.TemporaryDirectory(prefix="pgbouncer-") as folder:
        port, users = free_port(), Path(folder, "users.txt")
        users.write_text(f'"tunefleet" "{PASSWORD}"\n')
        settings = stack_secrets.pooler_settings(f"host=127.0.0.1 port={behind.port}", users)
        own = f"listen_addr = 127.0.0.1\nlisten_port = {port}\n"
        own += f"default_pool_size = {server_connections}\n" if server_connections else ""
        Path(folder, "pgbouncer.ini").write_text(f"{settings}\n{own}")
        server: Postgres = Postgres(
            [program, "pgbouncer.ini"],
            lambda: psycopg.connect(server.url("postgres")).close(),
            port,
            **account_in(folder),
        )
        with server:
            yield server


def account_in(folder: str) -> dict[str, Any]:
    """Neither PostgreSQL nor PgBouncer runs as root."""
    if os.geteuid() != 0:
        return {"cwd": folder}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": folder, "user": nobody.pw_uid, "group": nobody.pw_gid}


def redis() -> Redis:
    assert shutil.which("redis-server"), "Redis is not installed; run tests/install-services"
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    client = redis_client.Redis("127.0.0.1", port, password=PASSWORD, retry=None)
    return Redis([*command, "--requirepass", PASSWORD], client.ping, port)
