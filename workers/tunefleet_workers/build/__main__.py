"""`tunefleet worker build`."""

import logging
import math
from functools import partial

from tunefleet import host, linkers, queues, service
from tunefleet.child.handle import Child
from tunefleet.child.protocol import ChildOptions
from tunefleet.settings import Settings
from tunefleet.steps import CudaCompiler
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_workers import consumer
from tunefleet_workers.build import toolchains
from tunefleet_workers.build.builder import Builder

_CHILDREN_PER_SLOT = 8
"""More would finish a batch no sooner, so a large host works on several batches at once."""

log = logging.getLogger(__name__)


def main(settings: Settings, launch: service.Launch) -> None:
    found = linkers.require_linkers()
    new_child = partial(Child, launch.nursery or "")
    with new_child(ChildOptions(settings.build_memory_mb << 20, settings.lock_dir)) as child:
        tools = toolchains.Toolchains(found, _cuda_compiler(settings, launch, child))
    schema.wait_until_current(Database(settings.database, pooled=False))
    children = settings.build_children or host.build_child_count()
    slots = math.ceil(children / _CHILDREN_PER_SLOT)
    worker = consumer.new_worker(launch, "build", list(map(queues.build_queue, tools.names)), slots)
    builder = partial(Builder, settings, new_child, worker.id, children // slots, tools)
    consumer.consume(settings, launch, worker, f"build.{'-'.join(tools.names)}", builder)


def _cuda_compiler(settings: Settings, launch: service.Launch, child: Child) -> CudaCompiler | None:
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
    service.run_service(service.Service.BUILD, main, service.BUILDING)
