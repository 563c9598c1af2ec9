"""This runner's RPC session with its board."""

import io
import re
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import tvm_ffi
from tvm import rpc

from tunefleet.errors import BadInput, BoardAway, BoardLost
from tunefleet.formats.shared_libraries import ARCHITECTURES
from tunefleet.host import linkers
from tunefleet.protocol.boards import BoardAddress
from tunefleet.protocol.children import Fault
from tunefleet.service.children.handle import describe_ending
from tunefleet_workers.measure.runner.board import trackers

_AGENT = Path(__file__).with_name("agent.c")
_PART_BYTES = 4 << 20
_RETRY_S = 0.5
_ENDED = re.compile(r"the session ended with status (-?\d+)")
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    # Sooner than a kernel's usual time limit, so that a board that has vanished is not a timeout.
    socket.TCP_KEEPIDLE: 2,
    socket.TCP_KEEPINTVL: 1,
    socket.TCP_USER_TIMEOUT: 8000,
}


class Link:
    def __init__(self, session: Any, agents: Mapping[str, bytes]) -> None:
        self.session, self.device = session, session.cpu()
        self._functions: dict[str, Any] = {}
        self.architecture, self._agent = self._load_agent(agents)
        self.call("supervise")
        self.threads: int | None = None
        """For TVM's pool, until that has been started."""
        self.linker: str | None = None

    def call(self, name: str, *arguments: object) -> Any:
        """One of the agent's entries."""
        if name not in self._functions:
            self._functions[name] = self._agent[name]
        return self._functions[name](*arguments)

    def start_threads(self) -> None:
        if threads := self.threads:
            self.threads = None
            self.call("start_threads", str(threads))

    def send(self, file: BinaryIO, suffix: str) -> tuple[str, str]:
        """Returns its name and its path there. A loader would answer an old name from its cache."""
        name = uuid.uuid4().hex + suffix
        path = str(self.session.get_function("tvm.rpc.server.workpath")(name))
        self.call("append", path, bytearray(file.read(_PART_BYTES)))
        for part in iter(partial(file.read, _PART_BYTES), b""):
            self.call("append", path, bytearray(part))
        return name, path

    def load(self, library: bytes | Path) -> Any:
        with library.open("rb") if isinstance(library, Path) else io.BytesIO(library) as file:
            name, _ = self.send(file, ".so")
        module = self.session.load_module(name)
        self.session.remove(name)
        return module

    def _load_agent(self, agents: Mapping[str, bytes]) -> tuple[str, Any]:
        """Which of them loads tells the board's architecture."""
        refusal = ""
        for architecture, agent in agents.items():
            self.session.upload(bytearray(agent), name := f"agent-{architecture}.so")
            try:
                return architecture, self.session.load_module(name)
            except RuntimeError as error:
                refusal = _last_line(error)
                if not _is_connected():
                    raise
        missing = [name for name in ARCHITECTURES.values() if name not in agents]
        remedy = "".join(f"; if it is {n}, {linkers.install_advice(n)} here" for n in missing)
        raise BadInput(
            f"the board loads no library for Linux on {' or '.join(agents)} ({refusal}){remedy}"
        )


current: Link | None = None


def open_link(address: BoardAddress, agents: Mapping[str, bytes], patience_s: float) -> Link:
    """It waits for a board that is starting, or in use."""
    global current
    deadline = time.monotonic() + patience_s
    while True:
        try:
            host, port, key = trackers.server_for(address, deadline)
            session = rpc.connect(host, port, key)
            for connection in _connections():
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _TCP_OPTIONS.items():
                    connection.setsockopt(socket.IPPROTO_TCP, option, value)
            current = Link(session, agents)
            return current
        except (OSError, RuntimeError) as error:
            if time.monotonic() + _RETRY_S >= deadline:
                raise BoardAway(address.complaint(_last_line(error))) from None
        time.sleep(_RETRY_S)


def explained(step: Callable[[Any], Any], request: object) -> Any:
    """Tells a crash on the board, and the loss of the board, from a step's own errors."""
    try:
        return step(request)
    except Exception as error:
        if ended := _ENDED.search(str(error)):
            raise Fault("crash", describe_ending(int(ended[1]))) from None
        if not _is_connected():
            raise BoardLost("the board stopped answering; it may have rebooted") from None
        raise


def compile_agent(compiler: str) -> bytes:
    folders = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
    options = ["-x", "c", "-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fPIC", "-shared", "-s"]
    # A board need have no C++ library of this compiler's version.
    libraries = ["-nodefaultlibs", "-lpthread", "-ldl", "-lc", "-lgcc"]
    command = [compiler, *options, *(f"-I{folder}" for folder in folders), str(_AGENT), *libraries]
    done = subprocess.run([*command, "-o", "agent.so"], capture_output=True, text=True)
    if done.returncode:
        raise BadInput(f"{compiler} cannot compile the board's agent:\n{done.stderr[:3000]}")
    return Path("agent.so").read_bytes()


def _connections() -> Iterator[socket.socket]:
    """TVM does not show its socket, but this process has no other."""
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_ESTABLISHED:
            with socket.fromfd(found.fd, found.family, found.type) as connection:
                yield connection


def _is_connected() -> bool:
    return bool(list(_connections()))


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
