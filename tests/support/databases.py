"""Databases for one test each. Migrating is slow, so it is done once and the result is copied."""

import shutil
import uuid
from contextlib import closing, contextmanager

from tunefleet_db import schema
from tunefleet_db.engine import Database


class Templates:
    def __init__(self, folder, start_postgres):
        self._folder, self._postgres = folder, start_postgres
        self._migrated = {}

    def empty(self, backend):
        return closing(Database(self._create(backend)))

    @contextmanager
    def migrated(self, backend, **options):
        if backend not in self._migrated:
            with self.empty(backend) as database:
                schema.migrate(database)
            self._migrated[backend] = database.url.database
        with closing(Database(self._create(backend, self._migrated[backend]), **options)) as copy:
            yield copy

    def _create(self, backend, template=None):
        name = f"t{uuid.uuid4().hex}"
        if backend == "postgresql":
            return self._postgres().create_database(name, template)
        if template:
            shutil.copy(template, self._folder / name)
        return f"sqlite:///{self._folder / name}"
