"""A whole cluster behind PgBouncer in transaction mode, given only its URL."""

import psycopg

from tests.support import servers
from tests.support.program import matmul


def test_it_migrates_tunes_and_counts_on_four_server_connections(site, postgres, redis_url):
    direct = postgres.create_database("pooled")
    with (
        servers.pgbouncer(postgres, server_connections=4) as pooler,
        site.up("--database", pooler.url("pooled"), "--broker", f"{redis_url}/9") as cluster,
    ):
        job = cluster.tune(matmul(24, 32, 48), trials=16, batch_size=2)
        counted = {k[-1]: n for k, n in cluster.metrics().items() if k[0].endswith("trials_total")}
        with psycopg.connect(pooler.url("pooled"), prepare_threshold=None) as other_client:
            left_behind = other_client.execute(
                "SELECT name FROM pg_settings WHERE source = 'session'"
                " AND name <> ALL('{client_encoding,DateStyle,TimeZone,application_name,"
                "standard_conforming_strings}')"
                " UNION SELECT name FROM pg_prepared_statements"
            ).fetchall()
        log = cluster.process.log.read_text()

    assert (job["state"], job["tasks"][0]["outcomes"]["ok"], counted["ok"]) == ("succeeded", 16, 16)
    assert (left_behind, "waiting:" in log, "Traceback" in log) == ([], False, False), log
    with psycopg.connect(direct) as connection:
        assert connection.execute("SELECT count(*) FROM trials").fetchone() == (17,)
