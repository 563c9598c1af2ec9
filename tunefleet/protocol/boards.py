"""Where a board's RPC server, or its tracker, listens."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from tunefleet.errors import BadInput

_SCHEMES = ("rpc", "tracker")


@dataclass(frozen=True)
class BoardAddress:
    is_tracker: bool
    host: str
    port: int
    key: str

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{_SCHEMES[self.is_tracker]}://{host}:{self.port}{self.key and '/'}{self.key}"

    @property
    def is_this_host(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    def complaint(self, cause: str) -> str:
        program = "rpc_tracker, and servers with its key" if self.is_tracker else "rpc_server"
        return f"{self} gives no board ({cause}); correct the address, or start tvm.exec.{program}"


def is_an_address(text: str) -> bool:
    return text.strip().lower().partition(":")[0] in _SCHEMES


def read_address(text: str) -> BoardAddress:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        key, is_tracker = unquote(url.path.strip("/")), url.scheme == "tracker"
        is_plain = not (url.query or url.fragment or url.username) and len(key.split()) <= 1
        if url.hostname and url.port and is_plain and (key or not is_tracker):
            return BoardAddress(is_tracker, url.hostname, url.port, key)
    raise BadInput(
        f"device '{text.strip()}' cannot be read; write rpc://HOST:PORT or tracker://HOST:PORT/KEY"
    )
