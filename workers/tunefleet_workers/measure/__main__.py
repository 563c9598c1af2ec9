"""`tunefleet worker measure`."""

import logging
from functools import partial

from sqlalchemy.exc import IntegrityError

from tunefleet import host, queues, service, steps
from tunefleet.child.core_lock import CoreLock
from tunefleet.child.handle import Child
from tunefleet.child.protocol import ChildOptions
from tunefleet.kernel import Hardware
from tunefleet.settings import Settings
from tunefleet_db import fleet, schema
from tunefleet_db.engine import Database
from tunefleet_workers import consumer
from tunefleet_workers.measure.measurer import Measurer

_DESCRIBE_LIMIT_S = 60

log = logging.getLogger(__name__)


def main(settings: Settings, launch: service.Launch) -> None:
    cores, nursery = launch.cores or host.usable_cores(), launch.nursery or ""
    CoreLock(settings.lock_dir).mark_device(cores)
    with Child(nursery, ChildOptions(settings.run_memory_mb << 20, settings.lock_dir)) as child:
        hardware = child.run(steps.DESCRIBE_CPU, cores, _DESCRIBE_LIMIT_S)
    class_name = launch.device_class or f"cpu-{hardware.model}-{len(cores)}c"
    if advice := host.shared_cores_warning():
        log.warning("%s", advice)
    database = Database(settings.database, pooled=False)
    schema.wait_until_current(database)
    try:
        device_id = _register(database, settings.machine, class_name, hardware, cores)
    except IntegrityError:
        # Another worker added the class at the same moment.
        device_id = _register(database, settings.machine, class_name, hardware, cores)
    worker = consumer.new_worker(
        launch, "measure", [queues.measure_queue(class_name)], 1, device_id
    )
    measurer = partial(Measurer, settings, partial(Child, nursery), worker.id, device_id, cores)
    label = f"measure.{class_name}.cores-{host.format_cores(cores)}"
    consumer.consume(settings, launch, worker, label, measurer)


def _register(
    database: Database, machine: str, class_name: str, hardware: Hardware, cores: tuple[int, ...]
) -> int:
    name = f"cpu:{host.format_cores(cores)}"
    with database.write() as session:
        return fleet.register_device(session, class_name, hardware, machine, name, list(cores)).id


if __name__ == "__main__":
    service.run_service(service.Service.MEASURE, main, service.MEASURING)
