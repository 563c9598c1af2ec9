"""Asks a stock tracker for servers. TVM's own client would wait for one without end."""

import socket
import struct
import time
from typing import Any

from tvm.rpc import base

from tunefleet.errors import BadInput
from tunefleet.protocol.boards import BoardAddress

_CONNECT_S = 5.0
_PRIORITY = 1


def server_for(address: BoardAddress, deadline: float) -> tuple[str, int, str]:
    """Its host, its port and the key that it expects. Raises `OSError`."""
    if not address.is_tracker:
        return address.host, address.port, address.key
    try:
        request = [base.TrackerCode.REQUEST, address.key, "", _PRIORITY]
        host, port, key = _ask(address, request, max(deadline - time.monotonic(), 1))
    except TimeoutError:
        raise OSError("none of its servers with that key is free") from None
    return host, port, key


def count_servers(address: BoardAddress) -> int:
    if not address.is_tracker:
        return 1
    servers = _ask(address, [base.TrackerCode.SUMMARY], _CONNECT_S)["server_info"]
    keys = [server["key"].partition(":")[2] for server in servers]
    if address.key not in keys:
        known = f"it has {', '.join(sorted(set(keys)))}" if keys else "it has none at all"
        raise OSError(f"it has no server with that key; {known}")
    return keys.count(address.key)


def _ask(address: BoardAddress, request: list[object], patience_s: float) -> Any:
    magic = struct.pack("<i", base.RPC_TRACKER_MAGIC)
    with socket.create_connection((address.host, address.port), _CONNECT_S) as tracker:
        tracker.sendall(magic)
        if base.recvall(tracker, len(magic)) != magic:
            raise BadInput(f"{address} is not a tracker of TVM's; for a server, write rpc://")
        tracker.settimeout(patience_s)
        base.sendjson(tracker, request)
        code, answer = base.recvjson(tracker)
    if code != base.TrackerCode.SUCCESS:
        raise OSError(f"it refused: {answer}")
    return answer
