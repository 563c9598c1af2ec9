"""`tunefleet worker build`."""

import logging
import math
from dataclasses import replace
from functools import partial

from tunefleet.host import linkers
from tunefleet.host.memory import build_child_count
from tunefleet.protocol import queues
from tunefleet.protocol.children import ChildOptions
from tunefleet.protocol.steps import CudaCompiler
from tunefleet.service.children.handle import Child
from tunefleet.service.launch import BUILDING, Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_workers import consumer
from tunefleet_workers.build import toolchains
from tunefleet_workers.build.builder import Builder

_CHILDREN_PER_SLOT = 8
"""More would finish a batch no sooner, so a large host works on several batches at once."""

log = logging.getLogger(__name__)


def main(settings: Settings, launch: Launch) -> None:
    found = linkers.require_linkers()
    new_child = partial(Child, launch.nursery or "")
    with new_child(ChildOptions(settings.build_memory_mb << 20, settings.lock_dir)) as child:
        tools = toolchains.Toolchains(found, _cuda_compiler(settings, launch, child))
    schema.wait_until_current(Database(settings.database, pooled=False))
    children = settings.build_children or build_child_count()
    slots = math.ceil(children / _CHILDREN_PER_SLOT)
    worker = consumer.new_worker(launch, "build", list(map(queues.build_queue, tools.names)), slots)

    def one_of_many(options: ChildOptions) -> Child:
        return new_child(replace(options, one_of=children))

    builder = partial(Builder, settings, one_of_many, worker.id, children // slots, tools)
    consumer.consume(settings, launch, worker, f"build.{'-'.join(tools.names)}", builder)


def _cuda_compiler(settings: Settings, launch: Launch, child: Child) -> CudaCompiler | None:
    """One that was asked for must work. Otherwise the worker can do without."""
    if settings.cuda_compiler == "none":
        return None
    try:
        return toolchains.working_cuda_compiler(child, settings.cuda_compiler)
    except toolchains.NoCudaCompiler as error:
        if settings.cuda_compiler != "auto" or launch.needs_cuda:
            raise
        level = logging.WARNING if toolchains.installed_cuda_compilers() else logging.INFO
        log.log(level, "this worker takes no CUDA batches: %s", error)
        return None


if __name__ == "__main__":
    run_service(Service.BUILD, main, BUILDING)
