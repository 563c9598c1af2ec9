"""Starts services by forking, so that the libraries they share are imported only once.

It prints their process ids and exits, which hands them to its own parent, the supervisor.
"""

import gc
import importlib
import os
import runpy
import sys
import time

from tunefleet.service.launch import Launch

_SHARED = ("tunefleet_db.queries.results", "tunefleet_db.schema", "tunefleet_db.queries.fleet")


def main() -> None:
    """Arguments: a service's module and its `Launch`, for each service."""
    # Collections while importing find nothing, and later ones would dirty the shared pages.
    gc.disable()
    for module in _SHARED:
        importlib.import_module(module)
    launcher, services = os.getpid(), list(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    listeners = {Launch.model_validate_json(text).listener_fd for _, text in services}
    for module, text in services:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        os.setsid()
        os.dup2(2, 1)
        for descriptor in listeners - {Launch.model_validate_json(text).listener_fd}:
            if descriptor is not None:
                os.close(descriptor)
        while os.getppid() == launcher:
            time.sleep(0.001)
        sys.argv = [module, text]
        runpy.run_module(module, run_name="__main__")
        return
    os._exit(0)


if __name__ == "__main__":
    main()
