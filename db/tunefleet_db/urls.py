"""A database's URL: how it is read, and how it is shown."""

import re

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from tunefleet.errors import BadInput

_SEVERAL_HOSTS = re.compile(r"(postgres[^:]*://(?:[^/]*@)?)([^/?@]*,[^/?@]*)((?:[/?].*)?)")
_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::(\d+))?")


def parse_url(url: str) -> URL:
    try:
        parsed = _parse(url)
        if parsed.get_backend_name() in ("postgresql", "postgres"):
            return parsed.set(drivername="postgresql+psycopg")
        if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            return parsed
    except (ArgumentError, ValueError):
        pass
    raise BadInput(
        "the database's URL must look like postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
    )


def address_of(url: URL) -> str:
    """Without the password, or any option that may hold a secret."""
    places = {name: url.query[name] for name in ("host", "port") if name in url.query}
    plain = url.set(drivername=url.get_backend_name(), query={})
    options = "&".join(
        f"{name}={value if isinstance(value, str) else ','.join(value)}"
        for name, value in places.items()
    )
    return plain.render_as_string(hide_password=True) + (options and f"?{options}")


def _parse(url: str) -> URL:
    """libpq's `HOST:PORT,HOST:PORT` too, which SQLAlchemy takes only as options."""
    if (several := _SEVERAL_HOSTS.fullmatch(url)) is None:
        return make_url(url)
    found = [m for each in several[2].split(",") if (m := _HOST_AND_PORT.fullmatch(each))]
    hosts, ports = ",".join(m[1] for m in found), ",".join(m[2] or "5432" for m in found)
    return make_url(several[1] + several[3]).update_query_dict({"host": hosts, "port": ports})
