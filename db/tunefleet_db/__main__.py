"""`tunefleet migrate`."""

import time

from tunefleet.errors import Unreachable
from tunefleet.service.launch import Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.queries import fleet

_RETRY_S = 0.5


def main(settings: Settings, launch: Launch) -> None:
    database, deadline = Database(settings.database), time.monotonic() + launch.wait_s
    while True:
        try:
            _bring_up_to_date(database, launch)
            break
        except Unreachable:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_S)
    print(f"The database has schema {schema.current_revision(database)}.")


def _bring_up_to_date(database: Database, launch: Launch) -> None:
    schema.migrate(database)
    if launch.declared_classes:
        with database.write() as session:
            fleet.declare_classes(session, launch.declared_classes)


if __name__ == "__main__":
    run_service(Service.MIGRATE, main)
