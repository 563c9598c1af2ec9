"""The versions that are installed here."""

from importlib import metadata


def tvm_version() -> str:
    """Without importing TVM."""
    return version_of("apache-tvm")


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"
