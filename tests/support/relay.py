"""A loopback relay in front of a test's own server, which counts bytes and drops connections."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Passage)
        self.url, self.port = f"http://127.0.0.1:{self.server_address[1]}", urlsplit(url).port
        self.sent = self.received = 0
        self.drops = lambda: False
        """Asked before each chunk is passed on."""


class _Passage(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.port)) as server:
            while True:
                ready = select.select([client, server], [], [])[0][0]
                if not (chunk := ready.recv(1 << 18)) or relay.drops():
                    return
                if ready is client:
                    relay.sent += len(chunk)
                    server.sendall(chunk)
                else:
                    relay.received += len(chunk)
                    client.sendall(chunk)


@contextmanager
def relaying(url):
    with Relay(url) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield relay
        finally:
            relay.shutdown()
