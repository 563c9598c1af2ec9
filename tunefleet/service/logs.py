"""Log lines with fields, such as the job and the trial: JSON, or text for a terminal."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from tunefleet.service.settings import Settings

_OUR_PACKAGES = ("tunefleet", "tunefleet_db", "tunefleet_scheduler", "tunefleet_workers")

_fields: ContextVar[dict[str, object]] = ContextVar("fields")


@contextmanager
def about(**fields: object) -> Iterator[None]:
    """Add these fields to whatever this thread logs meanwhile."""
    token = _fields.set(_fields.get({}) | fields)
    try:
        yield
    finally:
        _fields.reset(token)


def add(**fields: object) -> None:
    """Like `about`, for the rest of the `about` that this is called in."""
    _fields.set(_fields.get({}) | fields)


def configure(settings: Settings, service: str) -> None:
    as_json = settings.log_format == "json" if settings.log_format else not sys.stderr.isatty()
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(service, as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level)


class Formatter(logging.Formatter):
    """One line a record, so that a user's text cannot pass for another record."""

    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(_fields.get({}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        message = record.getMessage()
        if self._as_json:
            head = {"time": time, "level": record.levelname, "service": self._service}
            return json.dumps({**head, "message": message, **fields}, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        text = message if message.isprintable() else json.dumps(message)
        return " ".join([time, record.levelname, f"{self._service}:", text, *pairs])
