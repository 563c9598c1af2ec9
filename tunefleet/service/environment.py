"""Keeps the variables that were exported for other projects away from the services."""

import os

# obstore would send objects to another endpoint, or add a token to the keys.
_FOREIGN_PREFIXES = ("AWS_", "CELERY_", "KOMBU_", "FLOWER_", "DJANGO_", "PROMETHEUS_", "_MP_FORK_")
_FOREIGN = {
    # Celery's.
    "C_BENCH",
    "C_STRICT_APP",
    "C_WARN_APP",
    "FORKED_BY_MULTIPROCESSING",
    "REMAP_SIGTERM",
    # Uvicorn's.
    "WEB_CONCURRENCY",
    # libpq's others only fill in what the URL leaves out. This one replaces its host.
    "PGHOSTADDR",
    # With these, names and times could not be read back.
    "PGCLIENTENCODING",
    "PGDATESTYLE",
}


def is_foreign(name: str) -> bool:
    """Whether a library would let this variable override tunefleet's settings."""
    return name.upper().startswith(_FOREIGN_PREFIXES) or name in _FOREIGN


def without_foreign() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_foreign(name)}
