"""Sends the files that the server lacks, and of a large one only the pieces that it lacks."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from tunefleet.client.upload_progress import UploadProgress
from tunefleet.core.limits import MAX_READ_BYTES, PIECE_BYTES
from tunefleet.errors import BadInput, NotFound, TooLarge, Unreachable
from tunefleet.formats.uploads import Outgoing
from tunefleet.protocol.views import Upload, UploadState

PATIENCE_S = 60.0
"""How long a server may be away, as for a restart."""

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 3.0

_Result = TypeVar("_Result")


class Dropped(Unreachable):
    """The server was there, but the connection broke before its answer was whole."""


class Server(Protocol):
    def upload(self, content: bytes | Iterable[bytes]) -> Upload: ...

    def offer_upload(self, upload_id: str, pieces: Sequence[str] = ()) -> UploadState: ...

    def upload_piece(self, upload_id: str, key: str, content: bytes) -> None: ...


class Uploader:
    def __init__(self, server: Server, progress: bool) -> None:
        self._server, self._progress = server, UploadProgress(progress)
        self._has_answered = self._is_old = False

    def send(self, files: Sequence[Outgoing], needs_new_server: bool = False) -> None:
        wanted = [file for file in files if not self._is_there(file)]
        if self._is_old:
            _require_fit_for_old_server(wanted, needs_new_server)
        with self._progress.of(sum(file.size for file in wanted)):
            for file in wanted:
                if self._is_old or file.size <= PIECE_BYTES:
                    self._send_whole(file)
                else:
                    self._send_in_pieces(file)

    def _is_there(self, file: Outgoing) -> bool:
        try:
            return not self._is_old and self._offer(file).size is not None
        except NotFound:
            self._has_answered = self._is_old = True
            return False

    def _send_whole(self, file: Outgoing) -> None:
        before = self._progress.done

        def pieces() -> Iterable[bytes]:
            for offset in file.offsets:
                yield (piece := file.piece(offset))
                self._progress.show(file.name, before + offset + len(piece))

        if self._patiently(lambda: self._server.upload(pieces())).id != file.id:
            raise file.changed()

    def _send_in_pieces(self, file: Outgoing) -> None:
        before = self._progress.done
        self._progress.show(file.name, before)
        keys = [hashlib.sha256(file.piece(offset)).hexdigest() for offset in file.offsets]
        while missing := set(self._offer(file, keys).missing):
            for offset, key in zip(file.offsets, keys, strict=True):
                if key in missing:
                    content = file.piece(offset)
                    self._patiently(partial(self._server.upload_piece, file.id, key, content))
                    missing.remove(key)
                    self._progress.show(file.name, before + offset + len(content))
        self._progress.show(file.name, before + file.size)

    def _offer(self, file: Outgoing, keys: Sequence[str] = ()) -> UploadState:
        return self._patiently(partial(self._server.offer_upload, file.id, keys))

    def _patiently(self, request: Callable[[], _Result]) -> _Result:
        """A server that was never there is not waited for, since its address may be wrong."""
        deadline, pause_s = None, _FIRST_PAUSE_S
        while True:
            try:
                answer = request()
                self._has_answered = True
                return answer
            except Unreachable as error:
                if not (self._has_answered or isinstance(error, Dropped)):
                    raise
                if deadline is None:
                    deadline = time.monotonic() + PATIENCE_S
                    self._progress.say(f"The upload tries again for {PATIENCE_S:g} s: {error}")
                elif time.monotonic() > deadline:
                    kept = "" if self._is_old else ". What has arrived is kept there for a day"
                    raise Unreachable(f"{error}{kept}") from None
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _require_fit_for_old_server(files: Sequence[Outgoing], needs_new_server: bool) -> None:
    old = "the server is older than this client, and takes"
    if needs_new_server:
        raise BadInput(
            f"{old} only a model with its weights inside, and one sample; upgrade it, or save the "
            "model with onnx.save(onnx.load(FILE), NEW_FILE) and give one --inputs"
        )
    for file in files:
        if file.size > MAX_READ_BYTES:
            raise TooLarge(f"{old} {MAX_READ_BYTES >> 20} MiB, less than {file.name}; upgrade it")
