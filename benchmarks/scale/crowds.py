"""Many SIMULATED devices in one process: python -m benchmarks.scale.crowds OPTIONS.

Each has its own row, heartbeat, connections and `Measurer`. In place of a Celery worker, which
would take 200 MB, it has a thread that takes Celery's messages from the real queue.
"""

import base64
import json
import os
import sys
import threading
import time
from functools import partial

import redis

from benchmarks.scale import simulated
from tunefleet.protocol import queues
from tunefleet.service.launch import Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_workers import consumer
from tunefleet_workers.heartbeat import Heartbeat
from tunefleet_workers.measure.measurer import Measurer
from tunefleet_workers.standby import Standby

_QUEUE = queues.measure_queue(simulated.CLASS)
_APART_S = 0.2
_LATE = queues.BatchMessage(batch=0, kind="trials", job="", task=0, size=1)


def _serve(settings: Settings, step_s: float, epoch: float, device_id: int) -> None:
    worker = consumer.new_worker(Launch(), "measure", [_QUEUE], 1, device_id)
    worker.host = f"{simulated.CLASS}-{device_id}"
    sleeper = partial(simulated.Sleeper, step_s, epoch)
    measurer = Measurer(settings, sleeper, worker.id, device_id, (), Standby())
    # It connects now. All at once, they would need more of these cores than a lease lasts.
    measurer(_LATE.model_dump())
    broker = redis.Redis.from_url(settings.broker, socket_timeout=None)
    Heartbeat(settings, worker).start()
    while found := broker.brpop([_QUEUE]):
        (payload,), *_ = json.loads(base64.b64decode(json.loads(found[1])["body"]))
        measurer(payload)


def main(settings: Settings, step_s: float, epoch: float, device_ids: list[int]) -> None:
    # They stand for other hosts, which would take nothing from the services.
    os.nice(10)
    for device_id in device_ids:
        arguments = settings, step_s, epoch, device_id
        threading.Thread(target=_serve, args=arguments, daemon=True).start()
        time.sleep(_APART_S)
    try:
        threading.Event().wait()
    finally:
        os._exit(0)


if __name__ == "__main__":
    options = json.loads(sys.argv.pop(1))
    run_service(Service.MEASURE, lambda settings, _: main(settings, **options))
