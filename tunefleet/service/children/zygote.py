"""The process that children are forked from. It imports, and then only forks and reaps.

A parent that has trained a model or run a parallel kernel has threads, and its forks hang.
Each connection stands for one child: closing it kills the child, and the child's end is
reported on it.
"""

import gc
import importlib
import json
import os
import re
import selectors
import shutil
import signal
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tunefleet.host import processes
from tunefleet.service.children.serve import serve

_OUTPUT_TAIL_BYTES = 2000
_NATIVE_FRAME = re.compile(r'^(!+ Segfault .*|  File "[^"]*(?<!\.py)", line \d+, in .*)\n?', re.M)
"""On a crash TVM prints the interpreter's own stack, which would crowd out the cause."""


@dataclass
class _Forked:
    control: socket.socket
    scratch: Path


class Zygote:
    def __init__(self, listener: socket.socket, scratch: Path) -> None:
        self._listener = listener
        self._scratch = scratch
        self._children: dict[int, _Forked] = {}
        self._signals, self._signal_sink = socket.socketpair()
        self._selector = selectors.PollSelector()

    def run(self) -> None:
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)
        while True:
            key, _ = self._selector.select()[0]
            if key.fileobj is self._listener:
                with suppress(OSError):
                    self._accept()
            elif key.fileobj is not self._signals:
                self._selector.unregister(key.fileobj)
                _kill(key.data)
            elif signal.SIGTERM in self._signals.recv(4096):
                return
            else:
                self._report_ended()

    def kill_all(self) -> None:
        for pid in self._children:
            _kill(pid)
            os.waitpid(pid, 0)
            processes.reap_group(pid)

    def _accept(self) -> None:
        control, _ = self._listener.accept()
        # Any local process can reach an abstract socket, and a child runs whatever it is sent.
        credentials = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.getuid():
            return
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            return
        try:
            # A cleaner of temporary files may have taken it during a quiet spell.
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            scratch, parent = Path(tempfile.mkdtemp(dir=self._scratch)), os.getpid()
            if (pid := os.fork()) == 0:
                control.close()
                self._become_child(parent, descriptors[0], scratch)
        except OSError as error:
            self._answer(control, None, str(error))
            return
        finally:
            os.close(descriptors[0])
        self._children[pid] = _Forked(control, scratch)
        self._selector.register(control, selectors.EVENT_READ, pid)
        self._answer(control, pid, None)

    def _answer(self, control: socket.socket, pid: int | None, failure: str | None) -> None:
        control.send(json.dumps([pid, failure, str(self._scratch.parent)]).encode())

    def _become_child(self, parent: int, descriptor: int, scratch: Path) -> NoReturn:
        try:
            processes.die_with(parent)
            os.setpgid(0, 0)
            os.set_inheritable(descriptor, False)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            inherited = [child.control for child in self._children.values()]
            for endpoint in (self._listener, self._signals, self._signal_sink, *inherited):
                endpoint.close()
            output = os.open(scratch / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.chdir(scratch)
            os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
            serve(Connection(descriptor))
        except EOFError:
            pass
        except BaseException as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    def _report_ended(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if (child := self._children.pop(pid, None)) is None:
                    continue
                processes.kill_group(pid)
                report = [os.waitstatus_to_exitcode(status), _tail(child.scratch / "output")]
                shutil.rmtree(child.scratch, ignore_errors=True)
                with suppress(KeyError):
                    self._selector.unregister(child.control)
                with child.control, suppress(OSError):
                    child.control.send(json.dumps(report).encode())


def _kill(pid: int) -> None:
    """The process too, since a new child may not have made its group yet."""
    os.kill(pid, signal.SIGKILL)
    processes.kill_group(pid)


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as output:
        output.seek(max(0, path.stat().st_size - 16 * _OUTPUT_TAIL_BYTES))
        text = _NATIVE_FRAME.sub("", output.read().decode(errors="replace").replace("\0", ""))
        return text[-_OUTPUT_TAIL_BYTES:].strip()
    return ""


def main() -> None:
    parent, descriptor, *modules = sys.argv[1:]
    processes.die_with(int(parent), signal.SIGTERM)
    processes.adopt_orphans()
    # Collections while importing find nothing, and later ones would dirty the shared pages.
    gc.disable()
    # TVM imports PyTorch if it can, which takes seconds. A plugin still may, later.
    sys.modules["torch"] = None  # type: ignore[assignment]
    for module in modules:
        importlib.import_module(module)
    del sys.modules["torch"]
    gc.freeze()
    gc.enable()
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as scratch:
        zygote = Zygote(socket.socket(fileno=int(descriptor)), Path(scratch))
        try:
            zygote.run()
        finally:
            zygote.kill_all()
    os._exit(0)


if __name__ == "__main__":
    main()
