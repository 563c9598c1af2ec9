"""A head, a builder and two devices, which share nothing but a network. The test is on the head."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.fleet import backends, network
from tests.support import servers
from tests.support.audits import Audit
from tests.support.program import Cluster, Site
from tests.support.waiting import wait_for

WORKERS = {
    "builder": ("worker", "build"),
    "first": ("worker", "measure", "--device", "cpu"),
    "second": ("worker", "measure", "--device", "cpu"),
}
DEVICES = ("first", "second")
RESUMES_WITHIN_S = 60
ROOT = Path(__file__).parents[2]


class Fleet(Audit):
    def __init__(self, folder, stack, hardened):
        """If it is `hardened`, it has TLS, and a database of its own hosts with a standby."""
        super().__init__()
        self.folder, self._stack, self._running = folder, stack, {}
        self.hosts = stack.enter_context(
            network.hosts("head", *WORKERS, "far", "primary", "standby")
        )
        head = self.hosts["head"]
        stack.enter_context(head.entered())
        self._secrets = folder / "secrets"
        self._secrets.mkdir()
        self._on_the_head("secrets", "create")
        self.settings = self.joining(head.address)
        password = (self._secrets / "postgres_password").read_text().strip()
        certificate = None
        if hardened:
            certificate = self._start_two_databases(password)
        else:
            stack.enter_context(backends.postgres(head, password))
        self.database_url = self.settings["TUNEFLEET_DATABASE_URL"]
        configuration, url = self._secrets / "redis.conf", self.settings["TUNEFLEET_BROKER_URL"]
        self.redis = stack.enter_context(
            backends.redis(head.address, configuration, url, certificate)
        )
        stack.callback(lambda: self.stop(*self._running))

    def joining(self, address):
        """The manual's cluster.env."""
        return dict(line.split("=", 1) for line in self._on_the_head("secrets", "show", address))

    def site(self, host, python=sys.executable):
        folder = self.folder / host
        folder.mkdir(exist_ok=True)
        return Site(folder, python, machine=host, lock_dir=folder / "locks")

    def run(self, host, *arguments, python=sys.executable, **options):
        with self.hosts[host].entered():
            return self.site(host, python).run(*arguments, **self.settings | options)

    def start(self, name, host, *arguments, python=sys.executable, **environment):
        starting = self.site(host, python).start(*arguments, **self.settings | environment)
        return self._keep(name, host, starting)

    def start_module(self, name, host, *arguments, **environment):
        """One of the repository's."""
        environment = self.site(host).environment | self.settings | environment
        return self._keep(name, host, _module(arguments, environment, self.folder / f"{name}.log"))

    def start_api(self, python=sys.executable):
        self.run("head", "migrate", python=python)
        self.start("api", "head", "api", python=python, TUNEFLEET_ADMIN_TOKEN=servers.PASSWORD)
        self.cluster = Cluster("http://127.0.0.1:8000", servers.PASSWORD, self.site("head"))
        wait_for(self.cluster.is_ready, "the API")

    def start_head(self, python=sys.executable):
        self.start_api(python)
        self.start("scheduler", "head", "scheduler", python=python)

    def start_worker(self, host, **options):
        return self.start(host, host, *WORKERS[host], **options)

    def start_all(self, python=sys.executable, **environment):
        self.start_head(python)
        for host in WORKERS:
            self.start_worker(host, python=python, **environment)
        self.wait_for_workers()

    def wait_for_workers(self):
        wait_for(lambda: len(self.query("SELECT id FROM workers")) == len(WORKERS), "the workers")

    def start_delay(self, delay_s):
        """Returns the settings with which a worker joins through it."""
        here, there = (self.hosts[name].address for name in ("far", "head"))
        self.start_module("delay", "far", "tests.fleet.delay", delay_s, here, there, 5432, 6379)

        def listens():
            with suppress(OSError), socket.create_connection((here, 6379)):
                return True

        wait_for(listens, "the proxy")
        return self.joining(here)

    def stop(self, *names):
        """The workers finish their batches, for which they need what was started before them."""
        for name in reversed(names):
            held, process = self._running.pop(name)
            with held:
                process.terminate()
                process.wait(90)

    def latest_measurement(self):
        return self.query("SELECT coalesce(max(id), 0) FROM measurements")[0][0]

    def wait_for_work_on(self, *hosts, event):
        """Of trials that are proposed from now on, so that every service has had a part in them."""
        started, ((latest,),) = (
            time.monotonic(),
            self.query("SELECT coalesce(max(id), 0) FROM trials"),
        )
        measuring = "SELECT host FROM trials t JOIN devices d ON d.id = device_id WHERE t.id > %s"

        def have_worked():
            return self.keep_busy() and {h for (h,) in self.query(measuring, latest)} >= {*hosts}

        wait_for(have_worked, f"work after {event}", RESUMES_WITHIN_S)
        print(f"\n{time.monotonic() - started:4.0f} s to new results after {event}", end="")
        self.check_nothing_is_lost()

    def _keep(self, name, host, starting):
        held = ExitStack()
        with self.hosts[host].entered():
            self._running[name] = held, held.enter_context(starting)
        return self._running[name][1]

    def _on_the_head(self, *arguments):
        done = self.site("head").run(*arguments, TUNEFLEET_SECRETS_DIR=str(self._secrets))
        return done.stdout.splitlines()

    def _start_two_databases(self, password):
        head, primary, standby = (self.hosts[name] for name in ("head", "primary", "standby"))
        addresses = [host.address for host in (head, primary, standby)]
        certificate = backends.make_certificate(self.folder, addresses)
        enter = self._stack.enter_context
        self.primary = enter(backends.postgres(primary, password, certificate))
        self.standby = enter(backends.postgres(standby, password, certificate, primary))
        backends.execute(self.primary, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        backends.execute(self.primary, "SELECT pg_reload_conf()")
        states = "SELECT sync_state FROM pg_stat_replication"
        wait_for(lambda: backends.execute(self.primary, states) == [("sync",)], "the standby")
        database, broker = (self.settings[f"TUNEFLEET_{n}_URL"] for n in ("DATABASE", "BROKER"))
        broker = broker.replace("redis://", "rediss://")
        database = database.replace(head.address, ",".join(addresses[1:]))
        self.settings = {
            "TUNEFLEET_DATABASE_URL": f"{database}?sslmode=verify-full&sslrootcert={certificate}",
            "TUNEFLEET_BROKER_URL": f"{broker}?ssl_ca_certs={certificate}",
        }
        return certificate


@contextmanager
def _module(arguments, environment, log):
    command = [sys.executable, "-m", *map(str, arguments)]
    with (
        log.open("a") as output,
        subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def running(folder, hardened=False):
    with ExitStack() as stack:
        yield Fleet(folder, stack, hardened)
