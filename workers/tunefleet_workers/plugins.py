"""A job's plugins, as a worker remembers them. It would otherwise ask at each batch."""

from collections.abc import Callable
from functools import lru_cache

from tunefleet.protocol.plugin_files import PluginSet
from tunefleet_db.engine import Database
from tunefleet_db.queries import job_plugins

_REMEMBERED_JOBS = 16


def plugin_reader(database: Database) -> Callable[[str], PluginSet]:
    @lru_cache(_REMEMBERED_JOBS)
    def read(job_id: str) -> PluginSet:
        with database.read() as session:
            return job_plugins.of_job(session, job_id)

    return read
