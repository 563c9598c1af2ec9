"""Request bodies. Routes read their own, so that a token is checked first and a limit holds."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO

from fastapi import Request
from starlette.requests import ClientDisconnect

from tunefleet.core.limits import MAX_JSON_BRACKETS, MAX_JSON_OBJECTS
from tunefleet.errors import BadInput, TooLarge
from tunefleet.formats import documents
from tunefleet_scheduler.api import disk
from tunefleet_scheduler.api.context import Services

_IN_MEMORY_BYTES = 1 << 20


@asynccontextmanager
async def received(
    context: Services, request: Request, limit_bytes: int
) -> AsyncIterator[IO[bytes]]:
    """The body in a temporary file, so that no request's size shows in the server's memory."""
    refusal = TooLarge(f"the request is over this route's limit of {limit_bytes >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise refusal
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    try:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > limit_bytes:
                raise refusal
            await context.lanes.request_bodies.run(_append, file, chunk)
        yield file
    except ClientDisconnect:
        raise BadInput("the request was cut off") from None
    finally:
        # After a failed write, closing tries that write again.
        with suppress(OSError):
            file.close()


def _append(file: IO[bytes], chunk: bytes) -> None:
    with disk.reporting_no_room():
        file.write(chunk)
        file.flush()


def as_json(body: IO[bytes], label: str) -> object:
    """Whatever its Content-Type, since `curl -d` sends another."""
    body.seek(0)
    text = documents.decode(body.read(), label)
    # The parser has no hook for lists, and an empty one takes twenty times its text.
    if text.count("[") > MAX_JSON_BRACKETS:
        raise TooLarge(f"{label} has over {MAX_JSON_BRACKETS:,} opening square brackets; split it")
    return documents.read_json(text, label, MAX_JSON_OBJECTS)


def described_as(schema: str | None) -> dict[str, object]:
    """For the API's description: a named schema, or else any bytes."""
    content: dict[str, object] = {"application/octet-stream": {"schema": {"type": "string"}}}
    if schema is not None:
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}
    return {"requestBody": {"required": True, "content": content}}
