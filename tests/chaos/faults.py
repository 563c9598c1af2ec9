"""The faults. Each strikes a running job, and returns once its cause is gone."""

from contextlib import closing, contextmanager, suppress

import psutil
from sqlalchemy import select

from tests.support.program import still_running
from tests.support.waiting import wait_for
from tunefleet.protocol import queues
from tunefleet.service.broker import create_app
from tunefleet.service.launch import Service
from tunefleet_db.engine import Database
from tunefleet_db.tables import Batch
from tunefleet_scheduler.control.dispatch import messages_for

FAULTS = {}


def fault(function):
    FAULTS[function.__name__] = function
    return function


def signal_all(processes, how):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            how(process)


@contextmanager
def frozen(process):
    processes = [process, *process.children()]
    signal_all(processes, psutil.Process.suspend)
    try:
        yield
    finally:
        signal_all(processes, psutil.Process.resume)


@contextmanager
def frozen_in_a_batch(rig, service):
    """Yields the worker and its claim."""
    while True:
        worker = rig.service(service.value)
        wait_for(lambda w=worker: rig.keep_busy() and rig.claims_of(w), "a claim")
        with frozen(worker):
            if claims := rig.claims_of(worker):
                yield worker, claims[0]
                return


def wait_until_taken_back(rig, claim):
    held = "SELECT id FROM batches WHERE id = %s AND attempt = %s AND state = 'claimed'"
    wait_for(lambda: not rig.query(held, *claim), "the batch to be taken back")


def kill(process):
    family = [process, *process.children(recursive=True)]
    process.kill()
    wait_for(lambda: not still_running(family), "its processes to end with it")


@fault
def kill_the_scheduler(rig):
    kill(rig.service(Service.SCHEDULER.value))


@fault
def freeze_the_scheduler_until_its_replica_takes_over(rig):
    with frozen(rig.service(Service.SCHEDULER.value)):
        rig.wait_for_new_results()


@fault
def kill_the_api(rig):
    kill(rig.service(Service.API.value))


@fault
def kill_a_build_worker(rig):
    with frozen_in_a_batch(rig, Service.BUILD) as (worker, _):
        kill(worker)


@fault
def kill_a_measure_worker(rig):
    with frozen_in_a_batch(rig, Service.MEASURE) as (worker, _):
        kill(worker)


@fault
def freeze_a_worker_past_its_lease(rig):
    with frozen_in_a_batch(rig, rig.rng.choice([Service.BUILD, Service.MEASURE])) as (_, claim):
        wait_until_taken_back(rig, claim)


@fault
def drain_a_worker(rig):
    losses = "SELECT losses FROM batches WHERE id = %s"
    with frozen_in_a_batch(rig, rig.rng.choice([Service.BUILD, Service.MEASURE])) as (
        worker,
        claim,
    ):
        before = rig.query(losses, claim[0])
        worker.terminate()
    wait_for(lambda: not still_running([worker]), "the worker to stop")
    wait_until_taken_back(rig, claim)
    assert rig.query(losses, claim[0]) == before


@fault
def restart_redis_empty(rig):
    unsent = "SELECT id FROM batches WHERE state = 'sent'"
    with rig.redis.crashed():
        wait_for(lambda: rig.keep_busy() and rig.query(unsent), "a message to be lost")


@fault
def restart_postgres(rig):
    def complaints():
        return rig.cluster.process.log.read_text().count("cannot be used")

    before = complaints()
    with rig.postgres.crashed():
        wait_for(lambda: complaints() > before + 3, "the services to notice")


@fault
def deliver_messages_twice_and_late(rig):
    """The latest batches, to both stages, whatever its state."""
    with (
        closing(Database(rig.database_url)) as database,
        database.read() as session,
        create_app(rig.redis.url) as app,
    ):
        found = session.scalars(select(Batch).order_by(Batch.id.desc()).limit(12)).all()
        for batch in rig.rng.sample(2 * found, 2 * len(found)):
            for batch.stage, task in (
                ("build", queues.BUILD_TASK),
                ("measure", queues.MEASURE_TASK),
            ):
                message = messages_for(session, [batch])[0].model_dump(mode="json")
                app.send_task(task, [message], queue=batch.queue)


@fault
def kill_the_whole_cluster(rig):
    kill(psutil.Process(rig.cluster.process.pid))
    rig.start_cluster()


def strike(rig, names):
    rig.wait_for_new_results()
    for name in names:
        print(name)
        rig.keep_busy()
        rig.check_nothing_is_lost()
        FAULTS[name](rig)
        rig.wait_for_new_results()
    rig.check_all_jobs_end_well()
