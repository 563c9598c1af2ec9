"""Opens a service's port."""

import os
import socket

from tunefleet.errors import BadInput


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=512)
    except OSError as error:
        raise BadInput(
            f"cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}); "
            f"choose another {flag} or --host"
        ) from None
    # Accepted sockets inherit this. Without it, each small answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
