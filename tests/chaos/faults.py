"""The faults that take seconds to mend. Each returns once its cause is gone."""

from collections import Counter
from contextlib import contextmanager

import psutil

from tests.chaos.glitches import GLITCHES
from tests.support.freezing import frozen
from tests.support.program import still_running
from tests.support.waiting import wait_for
from tunefleet.service.launch import Service

FAULTS = {}


def fault(function):
    FAULTS[function.__name__] = function
    return function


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
def kill_the_whole_cluster(rig):
    kill(psutil.Process(rig.cluster.process.pid))
    rig.start_cluster()


def strike(rig, rounds):
    """The faults of a round follow each other at once. Returns how many of each kind there were."""
    rig.wait_for_new_results()
    for names in rounds:
        print(*names, flush=True)
        rig.check_nothing_is_lost()
        for name in names:
            rig.keep_busy()
            (FAULTS | GLITCHES)[name](rig)
        rig.wait_for_new_results()
    rig.check_all_jobs_end_well()
    return Counter(name for names in rounds for name in names)
