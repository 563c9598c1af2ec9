"""`tunefleet worker measure`."""

import re
import socket

from sqlalchemy.exc import IntegrityError

from tunefleet import host, queues, service, steps
from tunefleet.child.core_lock import CoreLock
from tunefleet.child.handle import Child
from tunefleet.child.protocol import ChildOptions
from tunefleet.errors import BadInput
from tunefleet.kernel import Hardware
from tunefleet.settings import Settings
from tunefleet_db import fleet, schema
from tunefleet_db.engine import Database
from tunefleet_workers import consumer
from tunefleet_workers.measure.measurer import Measurer

_DESCRIBE_LIMIT_S = 60


def main(settings: Settings, launch: service.Launch) -> None:
    cores, nursery = launch.cores or host.usable_cores(), launch.nursery or ""
    CoreLock(settings.lock_dir).mark_device(cores)
    with Child(nursery, ChildOptions(settings.run_memory_mb << 20, settings.lock_dir)) as child:
        hardware = child.run(steps.DESCRIBE_CPU, cores, _DESCRIBE_LIMIT_S)
    class_name = (launch.device_class or f"cpu-{hardware.model}-{len(cores)}c").lower()
    if class_name in ("cpu", "cuda") or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,99}", class_name):
        raise BadInput(
            f"'{class_name}' cannot name a class; use letters, digits, '.', '_' and '-', "
            "and more than just 'cpu' or 'cuda'"
        )
    database = Database(settings.database, pooled=False)
    schema.wait_until_current(database)
    try:
        device_id = _register(database, class_name, hardware, cores)
    except IntegrityError:
        # Another worker added the class at the same moment.
        device_id = _register(database, class_name, hardware, cores)
    worker = consumer.new_worker(launch, "measure", queues.measure_queue(class_name), 1, device_id)
    worker_id = worker.id
    consumer.consume(
        settings,
        worker,
        f"measure-cpu-{host.format_cores(cores)}",
        lambda: Measurer(settings, nursery, worker_id, device_id, cores),
    )


def _register(
    database: Database, class_name: str, hardware: Hardware, cores: tuple[int, ...]
) -> int:
    name = f"cpu:{host.format_cores(cores)}"
    with database.write() as session:
        return fleet.register_device(
            session, class_name, hardware, socket.gethostname(), name, list(cores)
        ).id


if __name__ == "__main__":
    service.run_service(main, service.MEASURING)
