"""The errors of a database that say nothing about the transaction, which may succeed later."""

import logging
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tunefleet.errors import Unreachable

_RETRY_S = 1.0
_READ_ONLY_STATE, _NOT_ALLOWED_STATE, _FULL_STATE = "25006", "42501", "53100"
_NO_PRIMARY = ("session is read-only", "server is in hot standby mode")
"""What libpq says, with no code, of a host that `target_session_attrs` rules out."""

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Refusal:
    """Why a database takes no writes. It names no host or file, so anyone may be told."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


STANDBY = Refusal("the database is read-only", "promote it, or let it take writes again")
NOT_ALLOWED = Refusal("the database is read-only to its user", "grant that user its tables")
READ_ONLY_FILE = Refusal("the database is read-only", "make its files and their folder writable")
FULL = Refusal("the database's disk is full", "free some space there")


class DatabaseDown(Unreachable):
    """The database did not serve a transaction."""

    public = "the database cannot be used just now; see the API's log"


class DatabaseUnwritable(DatabaseDown):
    def __init__(self, refusal: Refusal, address: str) -> None:
        super().__init__(f"{refusal.cause} ({address}); {refusal.remedy}")
        self.public = str(refusal)


class StoreDown(DatabaseDown):
    """The blob store is the database's other half, so whoever waits for one waits for both."""

    def __init__(self, url: str, cause: str, is_earlier: bool) -> None:
        """The cause names no host."""
        store, remedy = "blob store", "or correct the services' TUNEFLEET_BLOB_URL"
        if is_earlier:
            store = "earlier blob store"
            remedy = "copy its objects to today's store, or tune the same files again"
        elif url.startswith("s3://"):
            remedy += " and its keys"
        said = f"cannot be used ({cause}); bring it back, {remedy}"
        super().__init__(f"the {store} at {url} {said}")
        self.public = f"the {store} {said}"


def refusal_in(error: BaseException | None) -> Refusal | None:
    """Of a driver's error."""
    if isinstance(error, sqlite3.Error):
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return {sqlite3.SQLITE_READONLY: READ_ONLY_FILE, sqlite3.SQLITE_FULL: FULL}.get(code)
    if (state := getattr(error, "sqlstate", None)) is not None:
        by_state = {_READ_ONLY_STATE: STANDBY, _NOT_ALLOWED_STATE: NOT_ALLOWED, _FULL_STATE: FULL}
        return by_state.get(state)
    # An error while connecting has only its text.
    if "No space left on device" in str(error):
        return FULL
    return STANDBY if any(words in str(error) for words in _NO_PRIMARY) else None


def outwait(
    attempt: Callable[[], _Result], meanwhile: Callable[[], None] = lambda: None
) -> _Result:
    """Repeat it for as long as the database is down, and log each new cause."""
    said = None
    while True:
        try:
            return attempt()
        except DatabaseDown as error:
            if str(error) != said:
                log.warning("waiting: %s", said := str(error))
        meanwhile()
        time.sleep(_RETRY_S)
