"""The Celery app, on Redis or on a folder."""

import re

from celery import Celery
from kombu import serialization

from tunefleet.errors import BadInput, Unreachable
from tunefleet.formats import fast_json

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
        app.conf.broker_url = broker_url
        app.conf.broker_transport_options = {
            # Redis need keep no copy of a message that a worker holds: the batch's row is one.
            "ack_emulation": False,
            # Without a timeout, publishing to a frozen Redis blocks for ever.
            "socket_timeout": _SOCKET_TIMEOUT_S,
            "socket_connect_timeout": _SOCKET_TIMEOUT_S,
        }
    else:
        raise BadInput("the broker's URL must start with redis://, rediss:// or file://")
    return app


def address_of(app: Celery) -> str:
    """The broker's URL without its password."""
    return re.sub(r"//.*@", "//", str(app.conf.broker_url)).partition("?")[0]


def check_broker(app: Celery) -> None:
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except Exception as error:
        raise Unreachable(
            f"the broker at {address_of(app)} does not answer ({error}); "
            "start it, or correct --broker or TUNEFLEET_BROKER_URL"
        ) from None
