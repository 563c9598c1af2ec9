"""`tunefleet migrate`."""

from tunefleet.service import Launch, run_service
from tunefleet.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database


def main(settings: Settings, _: Launch) -> None:
    database = Database(settings.database)
    schema.migrate(database)
    print(f"The database has schema {schema.current_revision(database)}.")


if __name__ == "__main__":
    run_service(main)
