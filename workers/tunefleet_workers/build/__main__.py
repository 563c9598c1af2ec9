"""`tunefleet worker build`."""

import math
import os
import platform
import shutil

from tunefleet import host, queues, service
from tunefleet.errors import BadInput
from tunefleet.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_workers import consumer
from tunefleet_workers.build.builder import Builder

_CHILDREN_PER_SLOT = 8
"""More would finish a batch no sooner, so a large host works on several batches at once."""


def main(settings: Settings, launch: service.Launch) -> None:
    compilers = [os.environ.get("CXX"), os.environ.get("CC"), "g++", "gcc", "clang++", "clang"]
    if not any(name and shutil.which(name) for name in compilers):
        raise BadInput("linking kernels needs a C++ compiler; install g++, or set CXX")
    schema.wait_until_current(Database(settings.database, pooled=False))
    children = settings.build_children or host.build_child_count()
    slots = math.ceil(children / _CHILDREN_PER_SLOT)
    worker = consumer.new_worker(launch, "build", queues.build_queue(platform.machine()), slots)
    nursery, worker_id = launch.nursery or "", worker.id
    consumer.consume(
        settings, worker, "build", lambda: Builder(settings, nursery, worker_id, children // slots)
    )


if __name__ == "__main__":
    service.run_service(main, service.BUILDING)
