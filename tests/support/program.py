"""Drives the installed `tunefleet` command, as a user would."""

import io
import json
import os
import signal
import subprocess
import sys
import uuid
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

import tunefleet
from tests.support.servers import free_port
from tests.support.waiting import wait_for

TUNEFLEET = str(Path(sys.executable).with_name("tunefleet"))
EXAMPLES = Path(__file__).parents[2] / "examples"


_QUICKER = {
    # A kernel's threads would spin whenever another test had one of their cores.
    "TUNEFLEET_CORES": str(max(os.sched_getaffinity(0))),
    # Trying a CUDA compiler would slow every cluster's start.
    "TUNEFLEET_CUDA_COMPILER": "none",
    # It links in a third of the time that g++ takes.
    "CXX": "gcc",
}


class Site:
    """A working folder with a TUNEFLEET_HOME and a TMPDIR of its own.

    `python` is that of the installation to run. `as_installed` leaves out the quicker settings.
    """

    def __init__(self, folder, python=sys.executable, as_installed=False, **settings):
        self.folder, self._python = folder, str(python)
        self._program = str(Path(python).with_name("tunefleet"))
        self.home, self.temporary = folder / "home", folder / "tmp"
        self.temporary.mkdir(exist_ok=True)
        self.sqlite_url = f"sqlite:///{self.home / 'tunefleet.db'}"
        self.environment = os.environ | {"TMPDIR": str(self.temporary)}
        if not as_installed:
            self.environment |= _QUICKER
        for name, value in {"home": self.home, **settings}.items():
            self.environment[f"TUNEFLEET_{name.upper()}"] = str(value)

    def run(self, *arguments, status=0, **environment):
        done = subprocess.run(
            [self._program, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def python(self, *arguments, **settings):
        """Returns what the program printed."""
        given = {f"TUNEFLEET_{name.upper()}": value for name, value in settings.items()}
        done = subprocess.run(
            [self._python, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | given,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    @contextmanager
    def start(self, *arguments, **environment):
        log = self.folder / f"{arguments[0]}-{len(list(self.folder.glob('*.log')))}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                # As from a terminal, even if the tests were started under nohup.
                ["env", "--default-signal=HUP", self._program, *map(str, arguments)],
                cwd=self.folder,
                env=self.environment | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        process.log = log
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()

    @contextmanager
    def up(self, *arguments):
        with self.start("up", "--port", "0", *arguments) as process:
            yield self.cluster_of(process)

    @contextmanager
    def api(self):
        """By itself, with no scheduler and no workers."""
        port, token = free_port(), "letmein"
        with self.start("api", "--port", port, TUNEFLEET_ADMIN_TOKEN=token) as process:
            cluster = Cluster(f"http://127.0.0.1:{port}", token, self, process)
            wait_for(cluster.is_ready, "the API")
            yield cluster
        assert "Traceback" not in process.log.read_text()

    def cluster_of(self, process):
        def record():
            assert process.poll() is None, process.log.read_text()
            path = self.home / "cluster.json"
            found = json.loads(path.read_text()) if path.exists() else None
            # One left by a killed cluster names a port that this process does not have.
            ports = [c.laddr.port for c in psutil.Process(process.pid).net_connections()]
            return found and int(found["url"].rpartition(":")[2]) in ports and found

        running = wait_for(record, "the cluster's record")
        cluster = Cluster(running["url"], running["token"], self, process)
        cluster.flower_url = running["flower_url"]
        assert cluster.http.get("/readyz").status_code == 200
        return cluster


class Cluster:
    def __init__(self, url, token, site, process=None):
        self.url, self.token, self.site, self.process = url, token, site, process
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def get(self, path, **query):
        response = self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def is_ready(self):
        try:
            return self.http.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def submit(self, *workloads, **fields):
        response = self.http.post("/v1/jobs", json={"workloads": list(workloads), **fields})
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}")

    def wait(self, job_id, until=lambda job: job["finished_at"]):
        return wait_for(lambda: until(job := self.job(job_id)) and job, f"job {job_id}", 240)

    def tune(self, *workloads, **fields):
        return self.wait(self.submit(*workloads, **fields))

    def trials(self, job_id):
        return self.get(f"/v1/jobs/{job_id}/trials", limit=1000)["items"]

    def export(self, job_id):
        response = self.http.get(f"/v1/jobs/{job_id}/export")
        assert response.status_code == 200, response.text
        folder = self.site.folder / f"export-{job_id}"
        zipfile.ZipFile(io.BytesIO(response.content)).extractall(folder)
        return folder

    def flower(self, path):
        login = ("admin", self.token)
        response = httpx.get(f"{self.flower_url}{path}", auth=login, timeout=60, trust_env=False)
        assert response.status_code == 200, response.text
        return response

    def metrics(self):
        """Each sample's value, by its name and its labels' values in order of their names."""
        response = self.http.get("/metrics")
        assert response.status_code == 200, response.text
        return {
            (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
            for family in text_string_to_metric_families(response.text)
            for sample in family.samples
        }

    def client(self):
        return tunefleet.Client(self.url, self.token)

    def example(self, name, *arguments):
        return self.site.python(EXAMPLES / name, *arguments, server=self.url, token=self.token)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def holder_of(cluster, scope):
    name = f"{scope}-{uuid.uuid4().hex}"
    created = cluster.http.post("/v1/tokens", json={"name": name, "scopes": [scope]})
    assert created.status_code == 201, created.text
    holder = Cluster(cluster.url, created.json()["token"], cluster.site)
    holder.name = name
    return holder


def matmul(m, n, k, **fields):
    return {"op": "matmul", "params": {"m": m, "n": n, "k": k}, **fields}


def still_running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_running(process)]


def warnings_of(job):
    """Without the notice of busy cores, which tests that run side by side may rightly get."""
    return [warning for warning in job["warnings"] if not warning.startswith("other work had")]
