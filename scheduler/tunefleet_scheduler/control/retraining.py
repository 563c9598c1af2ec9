"""Retrains the prior of each device class that is in use, as its stored trials grow."""

import logging
import threading
import time
from collections.abc import Collection

from tunefleet.search.messages import RETRAIN
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.queries import priors
from tunefleet_db.queries.search_requests import observations_of

_LOOK_EVERY_S = 30.0
"""Also before the first look, so that no short job waits for it."""
_TRAINING_LIMIT_S = 300

log = logging.getLogger(__name__)


class Retrainer:
    def __init__(self, database: Database, child: Child) -> None:
        self._database, self._child = database, child
        self._thread = threading.Thread()
        self._next_look = time.monotonic() + _LOOK_EVERY_S

    def look_after(self, class_names: Collection[str]) -> None:
        """Returns at once."""
        if class_names and time.monotonic() >= self._next_look and not self._thread.is_alive():
            self._next_look = time.monotonic() + _LOOK_EVERY_S
            self._thread = threading.Thread(target=self._run, args=(class_names,), daemon=True)
            self._thread.start()

    def _run(self, class_names: Collection[str]) -> None:
        for name in class_names:
            try:
                retrain_if_due(self._database, self._child, name)
            except Exception as error:
                log.warning("the prior of %s was not retrained: %s", name, error)
        self._child.close()


def retrain_if_due(database: Database, child: Child, class_name: str) -> None:
    with database.read() as session:
        if not priors.is_due(session, class_name):
            return
        last_trial = priors.last_trial(session)
        tasks = [observations_of(session, t) for t in priors.latest_tasks(session, class_name)]
    found = child.run(RETRAIN, tasks, _TRAINING_LIMIT_S)
    with database.write(notify=False) as session:
        priors.store(session, class_name, last_trial, sum(map(len, tasks)), found)
