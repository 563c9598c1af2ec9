"""Keeps a zygote running, and owns the socket on which services ask it for children."""

import logging
import os
import secrets
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Self

from tunefleet.host import processes

_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "CC", "CXX", "LD_LIBRARY_PATH", "PYTHONPATH")
_TOOLKIT = ("CUDA_HOME", "CUDA_PATH")
# Library thread pools would outlive a fork, and would sit on a device's cores.
_FIXED = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
# onnxruntime would otherwise report on users' models to its maker.
_FIXED["ORT_DISABLE_TELEMETRY"] = "1"
# Only a GPU's own runner may touch it.
_FIXED["CUDA_VISIBLE_DEVICES"] = ""
# Where PyTorch is installed, TVM would compile a bridge to it, and start CUDA before a fork.
_FIXED["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
_RESTART_PAUSE_S = 1.0

log = logging.getLogger(__name__)


class Nursery:
    """Requests wait in the socket's backlog while the zygote imports or restarts."""

    def __init__(
        self, preload: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> None:
        self.address = f"tunefleet-{secrets.token_hex(12)}"
        self._preload = preload
        inherited = {n: os.environ[n] for n in (*_INHERITED, *_TOOLKIT) if n in os.environ}
        self._environment = inherited | _FIXED | dict(environment or {})
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(256)
        self._closed = threading.Event()
        self._guard = threading.Lock()
        self._zygote: subprocess.Popen[bytes] | None = None
        # The zygote dies with the thread that starts it, so one thread does, for good.
        self._keeper = threading.Thread(target=self._keep, name="nursery", daemon=True)
        self._keeper.start()

    def close(self) -> None:
        with self._guard:
            self._closed.set()
            if self._zygote is not None:
                self._zygote.terminate()
        self._keeper.join()
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self) -> None:
        descriptor = self._listener.fileno()
        command = processes.python_module(
            "tunefleet.service.children.zygote", str(os.getpid()), str(descriptor), *self._preload
        )
        while True:
            with self._guard:
                if self._closed.is_set():
                    return
                self._zygote = subprocess.Popen(
                    command,
                    env=self._environment,
                    pass_fds=[descriptor],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            status = self._zygote.wait()
            if not self._closed.wait(_RESTART_PAUSE_S):
                log.warning("the children's parent process ended with %s; restarting it", status)
