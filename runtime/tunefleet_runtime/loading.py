"""Loads an export's library, and keeps it for as long as its model is in use."""

import ctypes
import os
import platform
import struct
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from tunefleet_runtime import native
from tunefleet_runtime.errors import CannotLoad

_LIBRARY, _WEIGHTS = "model_session.so", "model_weights.bin"
_ELF_HEADER = struct.Struct("<4s14xH20xQ10xHH2x")
_MACHINES = {62: "x86_64", 183: "aarch64"}


class LoadedModel:
    def __init__(self, folder: Path, threads: int) -> None:
        with ExitStack() as held:
            self.model = _load(folder / _LIBRARY, held)
            failure = native.Failure()
            self._state = self.model.open(os.fsencode(folder / _WEIGHTS), threads, failure)
            if not self._state:
                raise failure.exception()
            held.callback(self.model.close, self._state)
            # At exit, a daemon thread may still be running it.
            weakref.finalize(self, held.pop_all().close).atexit = False

    @property
    def threads(self) -> int:
        return int(self.model.threads(self._state))

    def run(
        self, feed: Sequence[tuple[str, native.Array]], observer: object = None
    ) -> list[tuple[str, native.Array]]:
        """A sequence gives its name to each of its tensors."""
        items = (native.Tensor * len(feed))(*(native.Tensor.over(*each) for each in feed))
        failure = native.Failure()
        outputs = self.model.run(self._state, native.Tensors(len(feed), items), observer, failure)
        if not outputs:
            raise failure.exception()
        try:
            return [(each.name.decode(), each.view().copy()) for each in outputs.contents.each()]
        finally:
            self.model.release(outputs)


def _load(path: Path, held: ExitStack) -> native.Model:
    """It loads a copy, since dlopen would take a new export at an old path for the one it has."""
    content = _read_library(path)
    try:
        copy = held.enter_context(os.fdopen(os.memfd_create(_LIBRARY), "wb"))
        copy.write(content)
        copy.flush()
        library = ctypes.CDLL(f"/proc/self/fd/{copy.fileno()}")
        held.callback(ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle))
        return native.Model.in_dll(library, "tunefleet_model_v1")
    except (OSError, ValueError) as error:
        raise CannotLoad(f"{path} cannot be loaded: {error}") from None


def _read_library(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise CannotLoad(_why_missing(path.parent)) from None
    except OSError as error:
        raise CannotLoad(f"{path} cannot be read: {error.strerror}") from None
    header = content[: _ELF_HEADER.size].ljust(_ELF_HEADER.size, b"\xff")
    magic, machine, sections_at, section_size, sections = _ELF_HEADER.unpack(header)
    # dlopen would crash on one that is cut short.
    if magic != b"\x7fELF" or len(content) < sections_at + sections * section_size:
        raise CannotLoad(f"{path} is cut short, or is no library; copy it again")
    built_for, here = (
        f"Linux on {_MACHINES.get(machine)}",
        f"{platform.system()} on {platform.machine()}",
    )
    if built_for != here:
        raise CannotLoad(f"{path} is for {built_for}, and this is {here}; tune the model for it")
    return content


def _why_missing(folder: Path) -> str:
    if not folder.is_dir():
        return f"{folder} is not a folder; give the one that `tunefleet tune --out` wrote"
    if (folder / "model.so").exists():
        return (
            f"{folder} has no {_LIBRARY}: its model is for a GPU, or was tuned before there were "
            "sessions. Run its model.so in TVM, or tune it again for a CPU"
        )
    return f"{folder} has no {_LIBRARY}; give the folder of a model's export"
