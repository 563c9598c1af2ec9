"""The secrets of the Compose stack: generated once, into a folder that its containers share."""

import secrets
from pathlib import Path

from tunefleet.errors import BadInput
from tunefleet.protocol.access import new_token


def create(folder: Path) -> None:
    """What exists is kept: PostgreSQL holds on to the first password that it was given."""
    for name in ("postgres_password", "redis_password"):
        _write_once(folder / name, secrets.token_hex(24))
    _write_once(folder / "redis.conf", f"requirepass {_read(folder / 'redis_password')}")
    _write_once(folder / "tunefleet_admin_token", new_token())
    users = folder / "pgbouncer_users.txt"
    _write_once(users, f'"tunefleet" "{_read(folder / "postgres_password")}"')
    _write_once(folder / "pgbouncer.ini", pooler_settings("host=postgres-server", users))
    for name, url in addresses(folder, "postgres", "redis").items():
        _write_once(folder / name.lower(), url)


def addresses(folder: Path, database_host: str, broker_host: str) -> dict[str, str]:
    """The settings with which a service joins the stack."""
    postgres, redis = (_read(folder / f"{server}_password") for server in ("postgres", "redis"))
    return {
        "TUNEFLEET_DATABASE_URL": f"postgresql://tunefleet:{postgres}@{database_host}/tunefleet",
        "TUNEFLEET_BROKER_URL": f"redis://:{redis}@{broker_host}/0",
    }


def pooler_settings(server: str, users: Path) -> str:
    """PgBouncer's. The Helm chart has the same."""
    return f"""[databases]
* = {server}

[pgbouncer]
listen_addr = *
listen_port = 5432
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
pool_mode = transaction
default_pool_size = 80
max_client_conn = 10000
server_login_retry = 1
tcp_keepidle = 5
tcp_keepintvl = 2
tcp_user_timeout = 15000
log_connections = 0
log_disconnections = 0"""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:
        raise BadInput(
            f"{path} cannot be read ({error.strerror}); run `tunefleet secrets create`"
        ) from None


def _write_once(path: Path, text: str) -> None:
    if path.exists():
        return
    draft = path.with_name(f".{path.name}")
    try:
        draft.write_text(f"{text}\n")
        # PostgreSQL and Redis run as other users. The volume is what keeps everyone else out.
        draft.chmod(0o644)
        draft.replace(path)
    except OSError as error:
        raise BadInput(
            f"{path} cannot be written ({error.strerror}); correct TUNEFLEET_SECRETS_DIR"
        ) from None
