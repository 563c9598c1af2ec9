"""A whole database as compressed SQL."""

import lzma
import re
import sqlite3
import subprocess
from contextlib import closing

import psycopg

from tests.support import servers


def save(url, path):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            sql = "\n".join(connection.iterdump())
    else:
        pg_dump = [servers.postgres_programs() / "pg_dump", "--inserts", "--no-owner", url]
        # Lines that start with a backslash are for psql.
        sql = re.sub(r"(?m)^\\(un)?restrict .*\n", "", subprocess.check_output(pg_dump, text=True))
    path.write_bytes(lzma.compress(sql.encode()))


def restore(path, url):
    """Into an empty database."""
    sql = lzma.decompress(path.read_bytes()).decode()
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            # As a release left it. A dump does not record that.
            connection.executescript(f"PRAGMA journal_mode = WAL; {sql}")
    else:
        with psycopg.connect(url) as connection:
            connection.execute(sql)
