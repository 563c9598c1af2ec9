from concurrent.futures import ThreadPoolExecutor
from queue import Empty
from threading import Event

from tunefleet.service import file_broker
from tunefleet.service.broker import create_app


def test_each_message_arrives_whole_and_once_under_contention(tmp_path):
    all_sent = Event()

    def publish(numbers):
        app = create_app(f"file://{tmp_path}")
        for number in numbers:
            app.send_task("task", [number, "x" * 20_000], queue="measure.cpu-x.1-2c")

    def consume():
        received = []
        with create_app(f"file://{tmp_path}").connection() as connection:
            queue = connection.SimpleQueue("measure.cpu-x.1-2c", no_ack=True)
            while True:
                is_last_look = all_sent.is_set()
                try:
                    (number, _), _, _ = queue.get_nowait().payload
                    received.append(number)
                except Empty:
                    if is_last_look:
                        return received

    with ThreadPoolExecutor(4) as threads:
        consumers = [threads.submit(consume) for _ in range(2)]
        try:
            list(threads.map(publish, [range(250), range(250, 500)]))
        finally:
            all_sent.set()

    assert sorted(n for consumer in consumers for n in consumer.result()) == list(range(500))


def test_broadcasts_to_a_listener_that_died_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(file_broker, "_UNREAD_MESSAGES", 5)
    app = create_app(f"file://{tmp_path}")
    with app.connection() as connection:
        abandoned = app.events.Receiver(connection).queue(connection.default_channel)
        abandoned.declare()

        with app.events.default_dispatcher() as events:
            for _ in range(20):
                events.send("worker-heartbeat")

        assert abandoned.queue_declare(passive=True).message_count == 5
