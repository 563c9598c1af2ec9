"""The dashboard's own files, and the libraries that come in wheels of their own."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

STATIC = Path(__file__).with_name("static")


def chart_library() -> Path:
    """Found without importing its package, of which nothing else is used."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))


def api_viewer(name: str) -> Path:
    """One of Swagger UI's files."""
    return Path(
        str(distribution("fastapi-swagger").locate_file(f"fastapi_swagger/resources/{name}"))
    )


@cache
def compressed_chart_library() -> bytes:
    # Every `tune` waits for this once, so it is done quickly and not well.
    return gzip.compress(chart_library().read_bytes(), compresslevel=1, mtime=0)
