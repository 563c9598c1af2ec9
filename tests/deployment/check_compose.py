"""`make test-compose`: the stack on a real Docker engine, as a user would run it.

It uses only the standard library, so that it runs in a fresh clone. With `--pooler` it also runs
the stack behind PgBouncer, which the image must then be able to install.
"""

import io
import json
import os
import secrets
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
SERVICES = {"postgres", "redis", "api", "scheduler", "build", "measure", "flower"}

IS_A_DEVICE_HERE = """
import os, pathlib
from tunefleet.service.children.core_lock import CoreLock
cores = os.sched_getaffinity(0)
print(len(CoreLock(pathlib.Path(os.environ["TUNEFLEET_LOCK_DIR"])).spare_cores(cores)) < len(cores))
"""


class Stack:
    def __init__(self):
        self.project = f"tunefleet-test-{secrets.token_hex(4)}"
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TUNEFLEET", "COMPOSE"))
        }
        # Docker then chooses free ports.
        self.environment = inherited | {
            "COMPOSE_PROJECT_NAME": self.project,
            "COMPOSE_DISABLE_ENV_FILE": "1",
            "TUNEFLEET_PORT": "0",
            "TUNEFLEET_FLOWER_PORT": "0",
        }

    def run(self, *command, check=True, given=b""):
        done = subprocess.run(
            command, cwd=ROOT, env=self.environment, input=given, capture_output=True
        )
        assert not (check and done.returncode), (done.stdout + done.stderr).decode()[-6000:]
        return done.stdout

    def compose(self, *arguments, check=True):
        return self.run("docker", "compose", *arguments, check=check).decode().strip()

    def up(self, *arguments):
        self.compose("up", "--detach", "--wait", *arguments)
        self.token = self.compose("exec", "-T", "api", "tunefleet", "token", "show")
        self._api, self._flower = (
            self.compose("port", "api", "8000"),
            self.compose("port", "flower", "5555"),
        )

    def containers(self):
        return json.loads(self.run("docker", "inspect", *self.compose("ps", "--quiet").split()))

    def curl(self, *arguments):
        return self.run("curl", "--silent", "--fail-with-body", "--noproxy", "*", *arguments)

    def api(self, path, *arguments):
        bearer = f"Authorization: Bearer {self.token}"
        return self.curl(f"http://{self._api}{path}", "--header", bearer, *arguments)

    def flower(self, path):
        return self.curl(f"http://{self._flower}{path}", "--user", f"admin:{self.token}").decode()

    def submit(self, size, trials, **fields):
        workload = {"op": "matmul", "params": dict.fromkeys("mnk", size)}
        body = json.dumps({"workloads": [workload], "trials": trials, **fields})
        return json.loads(self.api("/v1/jobs", "--data", body))["id"]

    def wait(self, job_id, until=lambda job: job["finished_at"]):
        def reached():
            job = json.loads(self.api(f"/v1/jobs/{job_id}"))
            return until(job) and job

        return wait_for(reached, f"job {job_id}", 300)

    def workers(self, role):
        return [name for name in json.loads(self.flower("/api/workers")) if name.startswith(role)]


def service_of(container):
    return container["Config"]["Labels"]["com.docker.compose.service"]


def starts_healthy_with_only_two_ports(stack):
    stack.up()
    containers = stack.containers()
    health = {service_of(c): c["State"]["Health"]["Status"] for c in containers}
    assert health == dict.fromkeys(SERVICES, "healthy"), health
    published = {
        (service_of(container), binding["HostIp"])
        for container in containers
        for bindings in container["NetworkSettings"]["Ports"].values()
        for binding in bindings or ()
    }
    assert published == {("api", "127.0.0.1"), ("flower", "127.0.0.1")}, published
    assert stack.compose("exec", "-T", "build", "id", "-u") != "0"
    stack.compose("exec", "-T", "measure", "tunefleet", "doctor")


def tunes_a_job_that_flower_shows(stack):
    stack.job = stack.wait(stack.submit(128, 16))
    assert (stack.job["state"], stack.job["trials"]) == ("succeeded", 16), stack.job
    assert stack.job["tasks"][0]["outcomes"]["ok"] == 16, stack.job
    wait_for(lambda: stack.workers("build.") and stack.workers("measure.cpu-"), "Flower's workers")
    tasks = json.loads(stack.flower("/api/tasks")).values()
    ran = {t["name"] for t in tasks if stack.job["id"] in t["args"] and t["state"] == "SUCCESS"}
    assert ran == {"tunefleet.build", "tunefleet.measure"}, tasks
    assert b"tunefleet_trials_total" in stack.api("/metrics")


def shows_no_secret(stack):
    files = ("postgres_password", "redis_password", "tunefleet_admin_token")
    hidden = stack.compose("exec", "-T", "api", "cat", *(f"/secrets/{f}" for f in files)).split()
    pages = ("/", "/broker", "/api/workers", f"/worker/{stack.workers('build.')[0]}")
    shown = [stack.compose("logs"), json.dumps(stack.containers()), *map(stack.flower, pages)]
    assert len(hidden) == len(files)
    assert not any(secret in text for secret in hidden for text in shown)


def keeps_its_jobs_through_down_and_a_scaled_up(stack):
    token, running = stack.token, stack.submit(96, 96)
    stack.wait(running, until=lambda job: job["trials"])
    stack.compose("down")
    stack.up("--scale", "build=2", "--scale", "measure=2")
    assert stack.token == token
    assert stack.wait(stack.job["id"]) == stack.job
    export = zipfile.ZipFile(io.BytesIO(stack.api(f"/v1/jobs/{stack.job['id']}/export")))
    assert "matmul.so" in export.namelist()
    resumed = stack.wait(running)
    assert (resumed["state"], resumed["trials"]) == ("succeeded", 96), resumed
    assert len(json.loads(stack.api("/v1/devices"))["items"]) == 1
    wait_for(lambda: len(stack.workers(("build.", "measure."))) == 4, "four workers in Flower")


def shares_the_core_lock_between_containers(stack):
    for service, index in (("build", "1"), ("build", "2"), ("scheduler", "1")):
        seen = stack.compose(
            "exec", "-T", "--index", index, service, "python", "-c", IS_A_DEVICE_HERE
        )
        assert seen == "True", service


def is_restored_from_a_backup(stack):
    in_postgres = ("docker", "compose", "exec", "-T", "postgres")
    dump = stack.run(*in_postgres, "pg_dump", "-U", "tunefleet", "--format=custom", "tunefleet")
    stack.compose("down", "--volumes")
    stack.compose("up", "--detach", "--wait", "postgres")
    stack.run(*in_postgres, "pg_restore", "-U", "tunefleet", "--dbname", "tunefleet", given=dump)
    stack.up()
    assert stack.wait(stack.job["id"]) == stack.job
    assert stack.api(f"/v1/jobs/{stack.job['id']}/export").startswith(b"PK")


def takes_a_given_token_and_a_worker_from_outside(stack, through="remote"):
    stack.run("docker", "rm", "--force", f"{stack.project}-outside", check=False)
    stack.compose("down")
    stack.environment |= {
        "COMPOSE_FILE": f"docker-compose.yml:docker-compose.{through}.yml",
        # Not 127.0.0.1, where a server of this host's own may have these ports.
        "SHARE_ADDRESS": "127.0.0.86",
        "TUNEFLEET_ADMIN_TOKEN": "a given, odd: token",
    }
    stack.up()
    assert stack.token == "a given, odd: token"
    settings = stack.compose("exec", "-T", "api", "tunefleet", "secrets", "show", "127.0.0.86")
    options = [f"--env={line}" for line in settings.splitlines()]
    options += ["--detach", "--init", "--network=host", f"--name={stack.project}-outside"]
    worker = ("tunefleet", "worker", "measure", "--class", through)
    stack.run("docker", "run", *options, f"{stack.project}:local", *worker)
    wait_for(lambda: stack.workers(f"measure.{through}."), "the worker from outside")
    job = stack.wait(stack.submit(64, 4, device=through))
    assert job["state"] == "succeeded", job


def takes_them_all_through_its_pooler(stack):
    takes_a_given_token_and_a_worker_from_outside(stack, "pooler")
    clients = "SELECT count(DISTINCT client_addr) FROM pg_stat_activity"
    assert (
        stack.compose("exec", "-T", "postgres", "psql", "-U", "tunefleet", "-Atc", clients) == "1"
    )


def main():
    stack = Stack()
    try:
        for check in (
            starts_healthy_with_only_two_ports,
            tunes_a_job_that_flower_shows,
            shows_no_secret,
            keeps_its_jobs_through_down_and_a_scaled_up,
            shares_the_core_lock_between_containers,
            is_restored_from_a_backup,
            takes_a_given_token_and_a_worker_from_outside,
            *[takes_them_all_through_its_pooler] * ("--pooler" in sys.argv),
        ):
            print(f"The stack {check.__name__.replace('_', ' ')}...", end=" ", flush=True)
            check(stack)
            print("ok", flush=True)
    except BaseException:
        print(f"FAILED\n{stack.compose('logs', '--tail', '15', check=False)}")
        raise
    finally:
        stack.run("docker", "rm", "--force", f"{stack.project}-outside", check=False)
        stack.compose("down", "--volumes", "--timeout", "2", check=False)
        stack.run("docker", "image", "rm", "--no-prune", f"{stack.project}:local", check=False)


if __name__ == "__main__":
    main()
