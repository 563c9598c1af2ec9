"""Routes under /v1/uploads: a file in one request, or piece by piece."""

import hashlib
import uuid
from contextlib import aclosing, suppress
from typing import IO, Annotated

from fastapi import APIRouter, Path, Request

from tunefleet.core.limits import MAX_UPLOAD_BYTES, PIECE_BYTES
from tunefleet.errors import BadInput, NotFound, TooLarge
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.spec import SHA256, UploadSpec
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import ModelOutline, Upload, UploadState
from tunefleet_db.files import Files, Stored
from tunefleet_db.model_folders import fetch_onnx, scratch_folder
from tunefleet_db.outages import DatabaseDown
from tunefleet_db.queries import blobs, pieces
from tunefleet_db.queries.pieces import Span
from tunefleet_scheduler.api import bodies
from tunefleet_scheduler.api.callers import Caller, Submitter
from tunefleet_scheduler.api.context import Context, Services

_LISTING_BYTES = 1 << 20
_OUTLINE_LIMIT_S = 120
_Hash = Annotated[str, Path(pattern=SHA256)]

router = APIRouter(prefix="/uploads", tags=["uploads"])


@router.post("", status_code=201, openapi_extra=bodies.described_as(None))
async def upload(context: Context, caller: Submitter, request: Request) -> Upload:
    """The body is the file itself. Its id is the SHA-256 of its content."""
    lane, arriving = context.lanes.uploads, _Arriving(context, caller)
    try:
        async with aclosing(bodies.in_pieces(context, request, MAX_UPLOAD_BYTES)) as received:
            async for piece in received:
                await lane.run(arriving.add, piece)
        return await lane.run(arriving.finish)
    except Exception:
        await lane.run(arriving.abandon)
        raise


@router.put("/{upload_id}", openapi_extra=bodies.described_as("UploadSpec"))
async def offer_upload(
    context: Context, caller: Submitter, request: Request, upload_id: _Hash
) -> UploadState:
    """Renews the upload if it is there. Otherwise joins its pieces, or says which are missing."""

    def take_stock(body: IO[bytes]) -> tuple[UploadState, list[Span]]:
        listed = parse(UploadSpec, bodies.as_json(body, "the upload")).pieces
        caller.confirm(context)
        with context.database.write(notify=False) as session:
            size = blobs.renew_upload(session, upload_id)
            joined = [span.key for span in pieces.of_blob(session, upload_id)]
        files = Files(context.database)
        if size is not None and not files.lost(joined):
            with context.database.write(notify=False) as session:
                # It may just have been mended, and then needs no joining.
                pieces.let_go(session, upload_id)
            return UploadState(id=upload_id, size=size), []
        with context.database.write(notify=False) as session:
            held = pieces.hold(session, upload_id, set(listed))
        lost = files.lost(held)
        missing = [key for key in dict.fromkeys(listed) if key not in held or key in lost]
        spans = [] if missing else [Span(key, held[key]) for key in listed]
        return UploadState(id=upload_id, missing=missing), spans

    async with bodies.received(context, request, _LISTING_BYTES) as body:
        state, spans = await context.lanes.uploads.run(take_stock, body)
    if not spans:
        return state
    return await context.lanes.joins.run(_join, context, Stored(upload_id, upload_id, spans))


@router.put("/{upload_id}/pieces/{piece}", status_code=204, openapi_extra=bodies.described_as(None))
async def upload_piece(
    context: Context, caller: Submitter, request: Request, upload_id: _Hash, piece: _Hash
) -> None:
    """`piece` is the SHA-256 of the body. It is kept for a day, for its upload to join."""

    def keep(body: IO[bytes]) -> None:
        content = _read(body)
        if not content or hashlib.sha256(content).hexdigest() != piece:
            raise BadInput(
                f"the body is empty, or its SHA-256 is not {piece}; "
                "the file may have changed while it was being sent, so send it again"
            )
        caller.confirm(context)
        Files(context.database).keep(upload_id, {piece: content})

    async with bodies.received(context, request, PIECE_BYTES) as body:
        await context.lanes.uploads.run(keep, body)


@router.get("/{upload_id}/model")
async def outline_model(context: Context, caller: Submitter, upload_id: _Hash) -> ModelOutline:
    """An ONNX file's inputs, and the other files that it needs."""
    return await context.lanes.submits.run(_outline, context, upload_id)


def _outline(context: Services, upload_id: str) -> ModelOutline:
    with context.database.read() as session:
        if not blobs.is_upload(session, upload_id):
            raise NotFound(f"there is no upload {upload_id}; send the file to POST /v1/uploads")
    with context.child() as child, scratch_folder() as folder:
        files = fetch_onnx(Files(context.database), upload_id, {}, folder)
        try:
            return child.run(steps.OUTLINE_MODEL, files.model, _OUTLINE_LIMIT_S)
        except Fault as fault:
            raise BadInput(f"the model could not be read: {fault}") from None


def _join(context: Services, stored: Stored) -> UploadState:
    if stored.size > MAX_UPLOAD_BYTES:
        raise TooLarge(f"the pieces add up to over the limit of {MAX_UPLOAD_BYTES >> 20} MiB")
    digest = hashlib.sha256()
    for content in Files(context.database).contents(stored.spans):
        digest.update(content)
    if digest.hexdigest() != stored.key:
        raise BadInput(
            f"these pieces make a file whose SHA-256 is {digest.hexdigest()}, not {stored.key}; "
            "it may have changed while it was being sent, so send it again"
        )
    with context.database.write(notify=False) as session:
        return UploadState(id=stored.attach(session, uploaded=True), size=stored.size)


class _Arriving:
    """A file that comes in one request, and is stored as it comes."""

    def __init__(self, context: Services, caller: Caller) -> None:
        self._context, self._caller = context, caller
        self._holder, self._digest = uuid.uuid4().hex, hashlib.sha256()
        self._spans: list[Span] = []

    def add(self, piece: IO[bytes]) -> None:
        self._caller.confirm(self._context)
        if content := _read(piece):
            key = hashlib.sha256(content).hexdigest()
            self._digest.update(content)
            Files(self._context.database).keep(self._holder, {key: content})
            self._spans.append(Span(key, len(content)))

    def finish(self) -> Upload:
        if not self._spans:
            raise BadInput.about(
                "body",
                "the upload is empty",
                "send the file as the body, as with --data-binary @FILE",
            )
        stored = Stored(self._digest.hexdigest(), self._holder, self._spans)
        with self._context.database.write(notify=False) as session:
            return Upload(id=stored.attach(session, uploaded=True), size=stored.size)

    def abandon(self) -> None:
        """Nobody can resume it, so its pieces need not wait a day."""
        if self._spans:
            with suppress(DatabaseDown), self._context.database.write(notify=False) as session:
                pieces.let_go(session, self._holder)


def _read(body: IO[bytes]) -> bytes:
    body.seek(0)
    return body.read()
