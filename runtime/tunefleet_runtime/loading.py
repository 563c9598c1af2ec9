"""Loads an export's library, and keeps it for as long as its model is in use."""

import ctypes
import json
import os
import platform
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tunefleet_runtime import native
from tunefleet_runtime.errors import CannotLoad, InvalidArgument

_LIBRARY, _WEIGHTS = "model_session.so", "model_weights.bin"
_ELF_HEADER = struct.Struct("<4s14xH20xQ10xHH2x")
_MACHINES = {62: "x86_64", 183: "aarch64"}

Feed = Sequence[tuple[str, native.Array]]
Results = list[tuple[str, native.Array]]
"""A sequence gives its name to each of its tensors."""


class Port(NamedTuple):
    """A sequence has no shape, and a size that varies is None."""

    name: str
    dtype: str
    shape: list[int | None] | None


class LoadedModel:
    provider = "CPUExecutionProvider"

    def __init__(self, folder: Path, threads: int) -> None:
        with ExitStack() as held:
            self.library, self.model = _load(folder / _LIBRARY, held)
            failure = native.Failure()
            self.opened = self.model.open(os.fsencode(folder / _WEIGHTS), threads, failure)
            if not self.opened:
                raise failure.exception()
            held.callback(self.model.close, self.opened)
            # At exit, a daemon thread may still be running it.
            weakref.finalize(self, held.pop_all().close).atexit = False
        self.inputs = list(map(_port, self.model.inputs.contents.each()))
        self.outputs = list(map(_port, self.model.outputs.contents.each()))
        self.metadata = json.loads(self.model.metadata_json)

    @property
    def threads(self) -> int:
        return int(self.model.threads(self.opened))

    def run(self, feed: Feed, observer: object = None) -> Results:
        return self.call(
            lambda inputs, failure: self.model.run(self.opened, inputs, observer, failure), feed
        )

    def call(self, run: Callable[[native.Tensors, native.Failure], Any], feed: Feed) -> Results:
        items = (native.Tensor * len(feed))(*(native.Tensor.over(*each) for each in feed))
        failure = native.Failure()
        if not (outputs := run(native.Tensors(len(feed), items), failure)):
            raise failure.exception()
        try:
            return [(each.name.decode(), each.view().copy()) for each in outputs.contents.each()]
        finally:
            self.model.release(outputs)


class LoadedState:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, failure = loaded, native.Failure()
        try:
            self.calls = native.States.in_dll(loaded.library, "tunefleet_states_v1")
        except ValueError:
            message = "the model was tuned before there were states; tune it again"
            raise InvalidArgument(message) from None
        self.opened = self.calls.open(loaded.opened, failure)
        if not self.opened:
            raise failure.exception()
        weakref.finalize(self, _close_state, self.calls, self.opened, loaded).atexit = False

    def run(self, feed: Feed) -> Results:
        return self._loaded.call(partial(self.calls.run, self.opened), feed)


def _port(port: native.Tensor) -> Port:
    shape = None if port.rank < 0 else [None if n < 0 else n for n in port.shape[: port.rank]]
    return Port(port.name.decode(), port.dtype.decode(), shape)


def _close_state(calls: native.States, opened: int, _kept_loaded: LoadedModel) -> None:
    calls.close(opened)


def _load(path: Path, held: ExitStack) -> tuple[ctypes.CDLL, native.Model]:
    """It loads a copy, since dlopen would take a new export at an old path for the one it has."""
    content = read_library(path)
    try:
        copy = held.enter_context(os.fdopen(os.memfd_create(_LIBRARY), "wb"))
        copy.write(content)
        copy.flush()
        library = ctypes.CDLL(f"/proc/self/fd/{copy.fileno()}")
        held.callback(ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle))
        return library, native.Model.in_dll(library, "tunefleet_model_v1")
    except (OSError, ValueError) as error:
        raise CannotLoad(f"{path} cannot be loaded: {error}") from None


def read_library(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise CannotLoad(_why_missing(path.parent, path.name)) from None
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


def _why_missing(folder: Path, name: str) -> str:
    if not folder.is_dir():
        return f"{folder} is not a folder; give the one that `tunefleet tune --out` wrote"
    if (folder / "model.so").exists():
        return (
            f"{folder} has no {name}: its model was tuned before there were sessions. "
            "Run its model.so in TVM, or tune it again"
        )
    return f"{folder} has no {name}; give the folder of a model's export"
