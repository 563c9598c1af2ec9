"""A cluster on PostgreSQL and Redis of its own, to which a benchmark adds services."""

import json
import secrets
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from sqlalchemy import text

from benchmarks.interleave import environment
from tests.support import servers
from tests.support.waiting import wait_for
from tunefleet.client.connection import Connection
from tunefleet.protocol.access import sign_in_link
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.protocol.spec import parse_job
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.queries import tallies


class Cluster:
    def __init__(
        self, folder: Path, stack: ExitStack, pooled: bool, settings: dict[str, object]
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.services: dict[str, list[psutil.Popen]] = {}
        postgres = stack.enter_context(servers.postgres(durable=True))
        redis = stack.enter_context(servers.redis())
        self._servers = {"PostgreSQL": postgres.pid, "Redis": redis.pid}
        url = postgres.create_database("scale")
        if pooled:
            pooler = stack.enter_context(servers.pgbouncer(postgres))
            url, self._servers["PgBouncer"] = pooler.url("scale"), pooler.pid
        self.database = stack.enter_context(closing(Database(url)))
        schema.migrate(self.database)
        port, token = servers.free_port(), secrets.token_hex()
        self._environment = environment() | {
            "TUNEFLEET_HOME": str(folder / "home"),
            "TUNEFLEET_DATABASE_URL": url,
            "TUNEFLEET_BROKER_URL": redis.url,
            "TUNEFLEET_ADMIN_TOKEN": token,
            **{f"TUNEFLEET_{name.upper()}": str(value) for name, value in settings.items()},
        }
        self._log = stack.enter_context((folder / "services.log").open("w"))
        stack.callback(self._stop)
        self.api = stack.enter_context(Connection(f"127.0.0.1:{port}", token, use_proxy=False))
        headers = {"Authorization": f"Bearer {token}"}
        http = httpx.Client(base_url=self.api.url, headers=headers, timeout=60, trust_env=False)
        self.http = stack.enter_context(http)
        self.sign_in_link = sign_in_link(self.api.url, token)
        self.start("api", "--port", str(port))
        wait_for(lambda: self.api.is_ready(1), "the API")

    def start(self, *command: str) -> None:
        name = command[1] if command[0] == "worker" else command[0]
        self.run(name, ["tunefleet", *command])

    def start_real_services(self) -> None:
        self.start("scheduler")
        self.start("worker", "build")
        self.start("worker", "measure")
        self.wait_for_workers(2)

    def wait_for_workers(self, count: int) -> None:
        wait_for(lambda: self.value("SELECT count(*) FROM workers") == count, "the workers")

    def simulate(self, name: str, **options: object) -> None:
        self.run(name, ["benchmarks.scale.simulated", name, json.dumps(options)])

    def submit(self, *operators: str, **fields: object) -> str:
        job = parse_job({"workloads": list(map(read_operator, operators)), **fields})
        return self.api.submit(job).id

    def value(self, query: str) -> Any:
        with self.database.read() as session:
            return session.scalar(text(query))

    def finished(self) -> float:
        """Trials."""
        with self.database.read() as session:
            return sum(tallies.totals(session)["trials"].values())

    def server_connections(self) -> int:
        return int(self.value("SELECT count(*) FROM pg_stat_activity WHERE datname = 'scale'"))

    @contextmanager
    def suspended(self, *names: str) -> Iterator[None]:
        chosen = [process for name, process in self.processes() if name in names]
        for process in chosen:
            process.suspend()
        try:
            yield
        finally:
            for process in chosen:
                process.resume()

    def processes(self) -> Iterator[tuple[str, psutil.Process]]:
        """Each with the name of its service or server."""
        roots = [(name, each.pid) for name, group in self.services.items() for each in group]
        for name, pid in (*roots, *self._servers.items()):
            root = psutil.Process(pid)
            yield from ((name, process) for process in (root, *root.children(recursive=True)))

    def cpu_seconds(self) -> dict[str, float]:
        """By service, with its children, living or ended."""
        spent: dict[str, float] = defaultdict(float)
        for name, process in self.processes():
            with suppress(psutil.NoSuchProcess):
                spent[name] += sum(process.cpu_times()[:4])
        return spent

    def run(self, name: str, arguments: list[str]) -> None:
        process = psutil.Popen(
            [sys.executable, "-m", *arguments],
            env=self._environment,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.services.setdefault(name, []).append(process)

    def _stop(self) -> None:
        processes = [process for group in self.services.values() for process in group]
        for process in processes:
            process.terminate()
        for stuck in psutil.wait_procs(processes, timeout=30)[1]:
            stuck.kill()


@contextmanager
def running(folder: Path, *, pooled: bool = False, **settings: object) -> Iterator[Cluster]:
    with ExitStack() as stack:
        yield Cluster(folder, stack, pooled, settings)
