"""Lets the API answer while a database that takes no writes holds up its start."""

import logging
import os
import threading
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from tunefleet.errors import TunefleetError
from tunefleet_db import outages, schema
from tunefleet_db.engine import Database
from tunefleet_db.outages import DatabaseDown, DatabaseUnwritable
from tunefleet_scheduler.api.app import problem_response

_FINISHING = "the API is starting after an outage of the database; try again"

log = logging.getLogger(__name__)


class Startup:
    """Wraps the app. Until `prepare` has succeeded, it serves at most the reads."""

    def __init__(self, app: ASGIApp, database: Database, prepare: Callable[[], None]) -> None:
        self._app, self._database, self._prepare = app, database, prepare
        self._held_up_by: str | None = None
        self._has_tables = False

    def begin(self) -> None:
        """A database that does not answer at all raises, since its URL may be wrong."""
        try:
            self._prepare()
        except DatabaseUnwritable as error:
            self._held_up_by = error.public
            threading.Thread(target=self._finish, name="startup", daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (cause := self._held_up_by) and scope["type"] == "http" and not self._can_serve(scope):
            await problem_response(503, cause)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _can_serve(self, scope: Scope) -> bool:
        if scope["path"] in ("/healthz", "/readyz"):
            return bool(scope["path"] == "/healthz")
        return self._has_tables and scope["method"] in ("GET", "HEAD")

    def _finish(self) -> None:
        try:
            outages.outwait(self._try_again)
        except Exception as error:
            log.error("the API cannot start: %s", error)
            os._exit(error.exit_code if isinstance(error, TunefleetError) else 1)
        self._held_up_by = None

    def _try_again(self) -> None:
        try:
            self._has_tables = schema.is_current(self._database)
            self._database.require_writable()
            self._held_up_by = _FINISHING
            self._prepare()
        except DatabaseDown as error:
            self._held_up_by = error.public
            raise
