"""Request bodies. Routes read their own, so that a token is checked first and a limit holds."""

import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO

from fastapi import Request
from starlette.requests import ClientDisconnect

from tunefleet.core.limits import MAX_JSON_BRACKETS, MAX_JSON_OBJECTS, PIECE_BYTES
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
    with _temporary_file() as file:
        async for chunk in _chunks(request, limit_bytes):
            await context.lanes.request_bodies.run(_append, file, chunk)
        yield file


async def in_pieces(
    context: Services, request: Request, limit_bytes: int
) -> AsyncGenerator[IO[bytes], None]:
    """Like `received`, but the file holds one piece at a time. The last may be empty."""
    with _temporary_file() as file:
        async for chunk in _chunks(request, limit_bytes):
            while chunk:
                room = PIECE_BYTES - file.tell()
                await context.lanes.request_bodies.run(_append, file, chunk[:room])
                chunk = chunk[room:]
                if file.tell() == PIECE_BYTES:
                    yield file
                    file.seek(0)
                    file.truncate()
        yield file


async def _chunks(request: Request, limit_bytes: int) -> AsyncIterator[bytes]:
    refusal = TooLarge(f"the request is over this route's limit of {limit_bytes >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise refusal
    size = 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit_bytes:
                raise refusal
            yield chunk
    except ClientDisconnect:
        raise BadInput("the request was cut off") from None


@contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    try:
        yield file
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
