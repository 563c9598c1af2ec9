"""`tunefleet worker build`."""

import math
from functools import partial

from tunefleet import host, linkers, queues, service
from tunefleet.child.handle import Child
from tunefleet.errors import BadInput
from tunefleet.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_workers import consumer
from tunefleet_workers.build.builder import Builder

_CHILDREN_PER_SLOT = 8
"""More would finish a batch no sooner, so a large host works on several batches at once."""


def main(settings: Settings, launch: service.Launch) -> None:
    found = linkers.find_linkers()
    if not found:
        raise BadInput("linking kernels needs a C++ compiler that works; install g++, or set CXX")
    schema.wait_until_current(Database(settings.database, pooled=False))
    children = settings.build_children or host.build_child_count()
    slots = math.ceil(children / _CHILDREN_PER_SLOT)
    worker = consumer.new_worker(launch, "build", list(map(queues.build_queue, found)), slots)
    new_child = partial(Child, launch.nursery or "")
    builder = partial(Builder, settings, new_child, worker.id, children // slots, found)
    consumer.consume(settings, launch, worker, f"build.{'-'.join(found)}", builder)


if __name__ == "__main__":
    service.run_service(service.Service.BUILD, main, service.BUILDING)
