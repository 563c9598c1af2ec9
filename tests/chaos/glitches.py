"""The faults that strike in an instant. Each waits until there is something for it to hit."""

import time
from contextlib import closing

import psutil
import redis
from sqlalchemy import select

from tests.support.freezing import frozen
from tests.support.waiting import wait_for
from tunefleet.protocol import queues
from tunefleet.service.broker import create_app
from tunefleet.service.launch import Service
from tunefleet_db.engine import Database
from tunefleet_db.tables import Batch
from tunefleet_scheduler.control.dispatch import messages_for

GLITCHES = {}

_SERVICES = (Service.API, Service.SCHEDULER, Service.BUILD, Service.MEASURE)
_LONGEST_PAUSE_S = 0.5


def glitch(function):
    GLITCHES[function.__name__] = function
    return function


def until_it_hits(rig, statement):
    """`%s` in it is a seeded text to shuffle by."""
    wait_for(lambda: rig.keep_busy() and rig.query(statement, str(rig.rng.random())), "a target")


def pause(rig, process):
    with frozen(process):
        time.sleep(rig.rng.uniform(0, _LONGEST_PAUSE_S))


@glitch
def end_a_database_connection(rig):
    until_it_hits(
        rig,
        "SELECT pg_terminate_backend(pid) FROM (SELECT pid FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        " AND backend_type = 'client backend'"
        " ORDER BY xact_start IS NULL, md5(pid || %s) LIMIT 1) chosen",
    )


@glitch
def end_a_redis_connection(rig):
    with redis.Redis.from_url(rig.redis.url) as client:
        own = str(client.client_id())
        others = wait_for(lambda: [c for c in client.client_list() if c["id"] != own], "a client")
        client.client_kill_filter(_id=rig.rng.choice(others)["id"])


@glitch
def lose_the_queued_messages(rig):
    with redis.Redis.from_url(rig.redis.url) as client:
        queued = "return redis.call('del', '-', unpack(redis.call('keys', '[bm][ue]*')))"
        wait_for(lambda: rig.keep_busy() and client.eval(queued, 0), "a message")


@glitch
def deliver_messages_twice_and_late(rig):
    """The latest batches, to both stages, whatever their states."""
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


@glitch
def take_a_batch_from_its_worker(rig):
    """As an expiry does, while the worker goes on with it."""
    until_it_hits(
        rig,
        "UPDATE batches SET state = 'waiting', worker_id = NULL, lease_expires_at = NULL"
        " WHERE id = (SELECT id FROM batches WHERE state = 'claimed' ORDER BY md5(id || %s)"
        " LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id",
    )


@glitch
def take_a_search_from_its_scheduler(rig):
    until_it_hits(
        rig,
        "UPDATE tasks SET leased_by = %s, lease_expires_at = now()"
        " WHERE lease_expires_at > now() RETURNING id",
    )


@glitch
def forget_a_live_worker(rig):
    until_it_hits(
        rig,
        "DELETE FROM workers WHERE id = (SELECT id FROM workers ORDER BY md5(id || %s) LIMIT 1)"
        " RETURNING id",
    )


@glitch
def pause_a_service(rig):
    pause(rig, rig.service(rig.rng.choice(_SERVICES).value))


@glitch
def pause_postgres(rig):
    pause(rig, psutil.Process(rig.postgres.pid))


@glitch
def pause_redis(rig):
    pause(rig, psutil.Process(rig.redis.pid))
