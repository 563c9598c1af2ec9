"""A real SeaweedFS, as an S3-compatible store on free loopback ports."""

import json
import signal
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
from obstore.store import S3Store

from tests.support.deployment import program
from tests.support.servers import PASSWORD, Server

BUCKET, ACCESS_KEY = "blobs", "tunefleet"
KEYS = {"blob_access_key": ACCESS_KEY, "blob_secret_key": PASSWORD}

_PARTS = ("master", "volume", "filer", "s3")
# Not an administrator, whose first write would create any bucket that it named.
_USER = {
    "name": "tunefleet",
    "credentials": [{"accessKey": ACCESS_KEY, "secretKey": PASSWORD}],
    "actions": ["Read", "Write", "List"],
}


class Seaweed(Server):
    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def url(self, prefix, bucket=BUCKET, endpoint=None):
        return f"s3://{bucket}/{prefix}?endpoint={endpoint or self.endpoint}"

    def objects(self, prefix):
        """A client of the test's own, to see and disturb what is stored."""
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.endpoint,
            region="us-east-1",
            access_key_id=ACCESS_KEY,
            secret_access_key=PASSWORD,
            client_options={"allow_http": True},
        )

    def __exit__(self, *_):
        # Asked nicely, it takes many seconds.
        sockets = {c.laddr for c in psutil.Process(self.pid).net_connections("unix") if c.laddr}
        self.stop(signal.SIGKILL)
        for path in sockets:
            Path(path).unlink(missing_ok=True)


@contextmanager
def serving_objects():
    """Its first write waits until the server is 15 s old."""
    with ExitStack() as taken:
        listeners = [taken.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        ports = {name: each.getsockname()[1] for name, each in zip(names, listeners, strict=True)}
    with tempfile.TemporaryDirectory(prefix="seaweed-") as folder:
        Path(folder, "users.json").write_text(json.dumps({"identities": [_USER]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": f"{folder}/filer",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": f"{folder}/s3",
            "s3.port.iceberg": 0,
        }

        def probe():
            with httpx.Client(trust_env=False, timeout=30) as http:
                filer = f"http://127.0.0.1:{ports['filer.port']}"
                http.put(f"{filer}/buckets/{BUCKET}/ready", content=b"yes").raise_for_status()
                http.get(f"{server.endpoint}/healthz").raise_for_status()

        command = [program("weed"), "server", *(f"-{name}={v}" for name, v in options.items())]
        server = Seaweed(command, probe, ports["s3.port"], cwd=folder)
        with server:
            yield server
