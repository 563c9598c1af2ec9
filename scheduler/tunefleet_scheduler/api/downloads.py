"""Sends a zip that is made while it is sent."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from anyio import CancelScope, create_task_group
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tunefleet.errors import TunefleetError
from tunefleet_scheduler.api.lanes import Lane

_SEND_BYTES = 1 << 20
_ZIP = "application/zip"
A_ZIP: dict[int | str, dict[str, Any]] = {200: {"content": {_ZIP: {}}}}
"""For a route's description."""

log = logging.getLogger(__name__)


class Download(Response):
    """A slow reader holds no thread. `resources` are closed however it ends."""

    def __init__(
        self, chunks: Iterator[bytes], resources: ExitStack, lane: Lane, name: str
    ) -> None:
        self._chunks, self._resources, self._lane = chunks, resources, lane
        self.status_code, self.background = 200, None
        disposition = f'attachment; filename="{name}"'
        self.init_headers({"Content-Type": _ZIP, "Content-Disposition": disposition})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._resources:
            async with create_task_group() as group:
                group.start_soon(_cancel_once_gone, receive, group.cancel_scope)
                await self._send(scope, send)
                group.cancel_scope.cancel()

    async def _send(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            while (chunk := await self._lane.run(next, self._chunks, None)) is not None:
                for start in range(0, len(chunk), _SEND_BYTES):
                    body = chunk[start : start + _SEND_BYTES]
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except (TunefleetError, OSError) as error:
            # Without its last chunk the connection is dropped, which clients take for a fault.
            log.warning("GET %s was cut off: %s", scope["path"], error)
        else:
            await send({"type": "http.response.body"})


async def _cancel_once_gone(receive: Receive, scope: CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
