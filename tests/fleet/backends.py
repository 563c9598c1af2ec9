"""The fleet's PostgreSQL and Redis, on their usual ports and with the stack's passwords."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import redis as redis_client

from tests.support import servers


def make_certificate(folder, addresses):
    """It is its own authority."""
    names = ",".join(f"IP:{address}" for address in addresses)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=fleet"
    files = "-keyout key.pem -out certificate.pem"
    command = [*request.split(), *files.split(), "-addext", f"subjectAltName={names}"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem"


@contextmanager
def postgres(host, password, certificate=None, standby_of=None):
    """With a certificate, it takes only TLS."""
    programs = servers.postgres_programs()
    with tempfile.TemporaryDirectory(prefix="postgres-") as name:
        folder, account = Path(name), servers.account_in(name)
        data, account["env"] = folder / "data", {"HOME": name}

        def run(program, *arguments):
            with host.entered():
                subprocess.run(
                    [programs / program, *arguments], check=True, capture_output=True, **account
                )

        if standby_of is not None:
            source = f"host={standby_of.address} user=tunefleet password={password}"
            run("pg_basebackup", "-D", data, "-d", source, "-R", "--no-sync", "--checkpoint=fast")
        else:
            (folder / "password").write_text(password)
            run(
                "initdb",
                "-D",
                data,
                "-U",
                "tunefleet",
                "--pwfile=password",
                "--no-sync",
                "-E",
                "UTF8",
                "--locale=C",
            )
            kind = "hostssl" if certificate else "host"
            rules = (f"{kind} {what} all all scram-sha-256\n" for what in ("all", "replication"))
            (data / "pg_hba.conf").write_text("".join(rules))
            for source, own in (("certificate.pem", "server.crt"), ("key.pem", "server.key")):
                if certificate:
                    shutil.copy(certificate.with_name(source), data / own)
                    shutil.chown(data / own, account["user"])
        settings = ["-c", "fsync=off", "-c", f"ssl={bool(certificate)}"]
        url = f"postgresql://tunefleet:{password}@{host.address}/postgres"
        command = [programs / "postgres", "-D", data, "-h", host.address, "-k", "", *settings]
        server = servers.Postgres(command, lambda: psycopg.connect(url).close(), **account)
        server.own_url = url
        with host.entered():
            server.__enter__()
        try:
            if standby_of is None:
                execute(server, "CREATE DATABASE tunefleet")
            yield server
        finally:
            # A primary that has lost its standby would wait for it.
            server.stop(signal.SIGQUIT)


def execute(server, statement):
    with psycopg.connect(server.own_url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def redis(address, configuration, url, certificate=None):
    command = ["redis-server", configuration, "--bind", address, "--save", ""]
    if certificate:
        files = "--tls-cert-file", certificate, "--tls-key-file", certificate.with_name("key.pem")
        command += ["--port", "0", "--tls-port", "6379", "--tls-auth-clients", "no", *files]
    return servers.Redis(command, redis_client.Redis.from_url(url, retry=None).ping)
