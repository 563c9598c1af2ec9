"""A cluster to break, on servers of its own.

`up` restarts the services that are killed. A second scheduler and a second measure worker, started
singly, are never harmed.
"""

import os
import random
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import servers
from tests.support.audits import Audit
from tests.support.program import Site, still_running
from tests.support.waiting import wait_for

LEASE_S = 4


class Rig(Audit):
    def __init__(self, folder, stack, seed, lease_s):
        super().__init__()
        self.rng = random.Random(seed)
        self.stack = stack
        self.postgres = stack.enter_context(servers.postgres())
        self.redis = stack.enter_context(servers.redis())
        self.database_url = self.postgres.create_database("chaos")
        urls = {"database_url": self.database_url, "broker_url": self.redis.url}
        self.site = Site(folder, lease_s=lease_s, **urls)
        self.seen = set()
        self.services = stack.enter_context(ExitStack())
        self.spares = [self.start("scheduler"), self.start("worker", "measure")]
        self.start_cluster()
        wait_for(lambda: len(self.query("SELECT id FROM workers")) == 3, "the spare worker")

    def start(self, *arguments, **environment):
        return self.services.enter_context(self.site.start(*arguments, **environment))

    def start_cluster(self):
        self.cluster = self.services.enter_context(self.site.up())

    def service(self, module):
        """The main process of one of `up`'s services."""

        def find():
            for process in psutil.Process(self.cluster.process.pid).children():
                with suppress(psutil.NoSuchProcess, OSError):
                    # Its launcher has the same command line, but prints to a pipe.
                    is_launcher = Path(f"/proc/{process.pid}/fd/1").is_fifo()
                    leads = os.getsid(process.pid) == process.pid
                    if module in process.cmdline() and leads and not is_launcher:
                        return process
            return None

        return wait_for(find, module)

    def claims_of(self, process):
        return self.query(
            "SELECT b.id, b.attempt FROM batches b JOIN workers w ON w.id = b.worker_id"
            " WHERE w.pid = %s",
            process.pid,
        )

    def check_nothing_is_lost(self):
        super().check_nothing_is_lost()
        for root in (self.cluster.process, *self.spares):
            self.seen.update(psutil.Process(root.pid).children(recursive=True))


@contextmanager
def running(folder, seed, lease_s=LEASE_S):
    with ExitStack() as stack:
        rig = Rig(folder, stack, seed, lease_s)
        yield rig
        rig.services.close()
        wait_for(lambda: not still_running(rig.seen), "every process to end")
    for log in folder.glob("*.log"):
        assert servers.PASSWORD not in log.read_text()
        assert rig.cluster.token not in log.read_text()
