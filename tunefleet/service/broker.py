"""The Celery app, on Redis or on a folder."""

import re
import socket
import uuid
from contextlib import suppress

from celery import Celery
from kombu import serialization

from tunefleet.errors import BadInput, Unreachable
from tunefleet.formats import fast_json
from tunefleet.service import redis_tls

_SOCKET_TIMEOUT_S = 5
_SERIALIZER = "plain-json"


def create_app(broker_url: str) -> Celery:
    # Kombu's own decoder is slow, and turns objects with certain keys into other types.
    serialization.register(_SERIALIZER, fast_json.dumps, fast_json.loads, "application/json")
    app = Celery("tunefleet", set_as_current=False, fixups=[])
    app.conf.update(
        accept_content=["json"],
        task_serializer=_SERIALIZER,
        task_ignore_result=True,
        # Together these make a worker hold exactly the message that it is working on.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        # The scheduler sends again whatever is lost, so publishing need not insist.
        task_publish_retry=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    scheme, _, location = broker_url.partition("://")
    if scheme == "file":
        app.conf.broker_url = "filesystem://localhost"
        app.conf.broker_transport = "tunefleet.service.file_broker:Transport"
        app.conf.broker_transport_options = {"folder": location}
    elif scheme in ("redis", "rediss"):
        app.conf.broker_url, app.conf.broker_use_ssl = redis_tls.split_off(broker_url)
        app.conf.broker_transport_options = {
            # Redis need keep no copy of a message that a worker holds: the batch's row is one.
            "ack_emulation": False,
            # Without a timeout, publishing to a frozen Redis blocks for ever.
            "socket_timeout": _SOCKET_TIMEOUT_S,
            "socket_connect_timeout": _SOCKET_TIMEOUT_S,
            # A worker that awaits a message sends nothing, and would never miss a vanished Redis.
            "socket_keepalive": True,
            "socket_keepalive_options": {
                socket.TCP_KEEPIDLE: 5,
                socket.TCP_KEEPINTVL: 2,
                socket.TCP_KEEPCNT: 5,
                socket.TCP_USER_TIMEOUT: 15_000,
            },
        }
    else:
        raise BadInput("the broker's URL must start with redis://, rediss:// or file://")
    return app


def address_of(app: Celery) -> str:
    """The broker's URL without its password."""
    return re.sub(r"//.*@", "//", str(app.conf.broker_url)).partition("?")[0]


def has_messages(app: Celery, queue: str) -> bool:
    """False as well if the broker does not say."""
    with suppress(Exception), app.pool.acquire(block=True) as connection:
        connection.ensure_connection(max_retries=0)
        # Both transports are Kombu's virtual ones, where this is the only way that writes nothing.
        return bool(connection.default_channel._size(queue))
    return False


def check_broker(app: Celery, takes_messages: bool = False) -> None:
    """A replica answers, and so does a Redis whose memory is full, but neither `takes_messages`."""
    problem = "does not answer"
    remedy = "start it, or correct --broker or TUNEFLEET_BROKER_URL"
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            if takes_messages:
                problem, remedy = "takes no messages", "use the primary, and give it room"
                # A write that changes nothing, since there is no such list.
                connection.default_channel.client.lpushx(uuid.uuid4().hex, "")
    except Exception as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            problem, remedy = "is not trusted", redis_tls.ADVICE
        raise Unreachable(
            f"the broker at {address_of(app)} {problem} ({error}); {remedy}"
        ) from None
