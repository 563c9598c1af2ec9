"""TVM's stock RPC servers and trackers, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

from tvm import rpc

from tests.support.servers import free_port
from tests.support.waiting import wait_for


class Stock:
    def __init__(self, folder, program, *arguments, python=sys.executable):
        self.port = free_port()
        self.log = folder / f"{program}-{self.port}.txt"
        ports = ["--host", "127.0.0.1", "--port", self.port, "--port-end", self.port + 1]
        self._command = list(map(str, [python, "-m", f"tvm.exec.{program}", *ports, *arguments]))
        self._environment = os.environ | {"TMPDIR": str(folder), "TVM_USE_RUNTIME_LIB": "1"}

    def start(self):
        with self.log.open("w") as output:
            self._process = subprocess.Popen(
                ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *self._command],
                env=self._environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait(self):
        def listens():
            assert self._process.poll() is None, self.log.read_text()
            return "bind to" in self.log.read_text()

        wait_for(listens, "TVM's server")

    def sessions(self):
        return self.log.read_text().count("connected from")

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextmanager
def running(*servers):
    for server in servers:
        server.start()
    try:
        for server in servers:
            server.wait()
        yield servers
    finally:
        for server in servers:
            server.kill()


@contextmanager
def tracked(folder, key, count):
    """Yields the tracker's URL for them, and the servers."""
    tracker = Stock(folder, "rpc_tracker")
    options = "--tracker", f"127.0.0.1:{tracker.port}", "--key", key
    with (
        running(tracker),
        running(*(Stock(folder, "rpc_server", *options) for _ in range(count))) as servers,
    ):

        def are_known():
            return len(rpc.connect_tracker("127.0.0.1", tracker.port).summary()["server_info"])

        wait_for(lambda: are_known() == count, "the servers to register")
        yield f"tracker://127.0.0.1:{tracker.port}/{key}", servers
