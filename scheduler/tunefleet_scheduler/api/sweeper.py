"""Frees the pieces of the files that any service has let go, outside that service's work."""

import logging
import threading
import time

from tunefleet_db.engine import Database
from tunefleet_db.files import Files
from tunefleet_db.outages import DatabaseDown

_FIRST_AFTER_S, _EVERY_S = 5, 60

log = logging.getLogger(__name__)


def start(database: Database) -> None:
    threading.Thread(target=_run, args=(Files(database),), name="sweeper", daemon=True).start()


def _run(files: Files) -> None:
    # Soon, since the embedded cluster may not live for long.
    time.sleep(_FIRST_AFTER_S)
    while True:
        try:
            files.sweep()
        except DatabaseDown as error:
            log.debug("unused pieces will be freed later: %s", error)
        except Exception:
            log.exception("unused pieces were not freed")
        time.sleep(_EVERY_S)
