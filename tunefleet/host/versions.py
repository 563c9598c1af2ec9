"""The versions that are installed here."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path


def tvm_version() -> str:
    """Without importing TVM."""
    return version_of("apache-tvm")


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


@cache
def source_digest() -> str:
    """Of this package. What one form of it has compiled, another compiles again."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
