"""An API of one command's own, on a home whose cluster is not running. It has no workers.

It takes no lock and announces nothing, so a cluster may start beside it.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import httpx
from pydantic import SecretStr

from tunefleet.errors import BadInput, Unreachable
from tunefleet.host import processes
from tunefleet.local.home import Home
from tunefleet.protocol.access import new_token
from tunefleet.service.launch import Launch, Service
from tunefleet.service.listening import listen
from tunefleet.service.settings import Settings

_START_LIMIT_S = 600
"""It may have a large database to migrate."""


def has_results(settings: Settings) -> bool:
    """If the home's cluster had another database, only the settings can say which."""
    is_known = settings.database_url or settings.database_file.exists()
    return sys.platform == "linux" and Home(settings).has_run and bool(is_known)


@contextmanager
def reading(settings: Settings) -> Iterator[tuple[str, str]]:
    """Its URL, and a token for it."""
    token = new_token()
    own = settings.model_copy(update={"admin_token": SecretStr(token)})
    with tempfile.TemporaryFile("w+") as log:
        with listen("127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            launch = Launch(
                supervisor_pid=os.getpid(),
                listener_fd=listener.fileno(),
                migrate=True,
                jobs_since=datetime.now(UTC),
                is_alone=True,
            )
            api = subprocess.Popen(
                processes.python_module(*launch.arguments(Service.API)),
                env=own.as_environment(),
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            if not _answers(url):
                status, _ = api.wait(), log.seek(0)
                cause = (log.read().splitlines() or ["no message"])[-1].removeprefix("error: ")
                kind = BadInput if status == BadInput.exit_code else Unreachable
                raise kind(f"the results in {settings.home} cannot be read: {cause}")
            yield url, token
        finally:
            # Its children's parent then removes their temporary files.
            api.send_signal(signal.SIGKILL)
            api.wait()


def _answers(url: str) -> bool:
    """The request waits on the socket until the API listens, and fails if that ends."""
    with suppress(httpx.TransportError):
        return httpx.get(
            f"{url}/healthz", timeout=_START_LIMIT_S, trust_env=False, verify=False
        ).is_success
    return False
