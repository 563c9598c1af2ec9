"""`tunefleet worker measure`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sqlalchemy.exc import IntegrityError

from tunefleet.core.hardware import Hardware
from tunefleet.errors import BoardAway
from tunefleet.host import gpus, linkers
from tunefleet.host.cores import format_cores, shared_cores_warning, usable_cores
from tunefleet.protocol import queues, steps
from tunefleet.protocol.boards import BoardAddress
from tunefleet.protocol.children import ChildOptions, Fault
from tunefleet.service.children.core_lock import CoreLock
from tunefleet.service.children.handle import Child
from tunefleet.service.children.nursery import Nursery
from tunefleet.service.launch import MEASURING, Launch, Service
from tunefleet.service.running import run_service, show_alive
from tunefleet.service.settings import Settings
from tunefleet_db import outages, schema
from tunefleet_db.engine import Database
from tunefleet_db.queries import fleet
from tunefleet_workers import consumer
from tunefleet_workers.measure.measurer import Measurer
from tunefleet_workers.measure.messages import DESCRIBE_BOARD, Board, BoardQuestion
from tunefleet_workers.measure.nurseries import plugins_nursery, runtime_nursery

_DESCRIBE_LIMIT_S = 60
_FIRST_PATIENCE_S, _REBOOT_S = 10, 90

log = logging.getLogger(__name__)


def main(settings: Settings, launch: Launch) -> None:
    if launch.gpu is not None:
        _offer_gpu(settings, launch, launch.gpu)
    elif launch.board is not None:
        with Nursery(MEASURING) as nursery:
            _offer_board(settings, launch, launch.board, nursery.address)
    elif launch.nursery is not None:
        _offer_cores(settings, launch, launch.nursery)
    else:
        with Nursery(MEASURING) as nursery:
            _offer_cores(settings, launch, nursery.address)


def _offer_gpu(settings: Settings, launch: Launch, gpu: gpus.HostGpu) -> None:
    gpus.lock(gpu, settings.lock_dir)
    with runtime_nursery(gpu) as nursery, plugins_nursery(gpu) as whole:
        new_child = partial(Child, nursery.address, plugins_nursery=whole.address)
        name, label = f"cuda:{gpu.uuid}", f"gpu-{gpu.index}"
        _consume(settings, launch, new_child, gpu.hardware, name, label)


def _offer_board(settings: Settings, launch: Launch, address: BoardAddress, nursery: str) -> None:
    question = BoardQuestion(address, linkers.require_linkers(), launch.target, _FIRST_PATIENCE_S)
    with Child(nursery, ChildOptions(settings.run_memory_mb << 20, settings.lock_dir)) as child:
        try:
            board = child.run(DESCRIBE_BOARD, question, _DESCRIBE_LIMIT_S)
        except Fault as fault:
            raise BoardAway(address.complaint(f"its probe failed: {fault}")) from None
    board = replace(board, patience_s=_REBOOT_S)
    label = f"board-{address.port}"
    _consume(settings, launch, partial(Child, nursery), board.hardware, str(address), label, board)


def _offer_cores(settings: Settings, launch: Launch, nursery: str) -> None:
    cores = launch.cores = launch.cores or usable_cores()
    CoreLock(settings.lock_dir).mark_device(cores)
    with Child(nursery, ChildOptions(settings.run_memory_mb << 20, settings.lock_dir)) as child:
        hardware = child.run(steps.DESCRIBE_CPU, cores, _DESCRIBE_LIMIT_S)
    if advice := shared_cores_warning():
        log.warning("%s", advice)
    listed = format_cores(cores)
    _consume(
        settings, launch, partial(Child, nursery), hardware, f"cpu:{listed}", f"cores-{listed}"
    )


def _consume(
    settings: Settings,
    launch: Launch,
    new_child: Callable[[ChildOptions], Child],
    hardware: Hardware,
    name: str,
    label: str,
    board: Board | None = None,
) -> None:
    class_name, cores = launch.device_class or hardware.class_name, launch.cores
    database = Database(settings.database, pooled=False)
    schema.wait_until_current(database)

    def register() -> int:
        with database.write() as session:
            identity = settings.machine, name, [] if hardware.gpu else list(cores)
            return fleet.register_device(session, class_name, hardware, *identity).id

    try:
        device_id = outages.outwait(register, partial(show_alive, settings))
    except IntegrityError:
        # Another worker added the class at the same moment.
        device_id = outages.outwait(register, partial(show_alive, settings))
    worker = consumer.new_worker(
        launch,
        "measure",
        [queues.measure_queue(class_name)],
        board.servers if board else 1,
        device_id,
    )
    arguments = settings, new_child, worker.id, device_id, cores
    measurer = partial(Measurer, *arguments, is_gpu=hardware.gpu is not None, board=board)
    consumer.consume(settings, launch, worker, f"measure.{class_name}.{label}", measurer)


if __name__ == "__main__":
    run_service(Service.MEASURE, main)
