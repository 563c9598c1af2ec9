"""The processor architectures that this host can link kernels for."""

import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tunefleet.errors import BadInput
from tunefleet.formats.shared_libraries import ARCHITECTURES, architecture_of

_PROBE_LIMIT_S = 60


def find_linkers() -> dict[str, str]:
    """A compiler for each architecture.

    Each is tried, since its name proves little: `CXX` may be a cross compiler, and a cross compiler
    may lack its C library.
    """
    native = ["g++", "gcc", "clang++", "clang"]
    found: dict[str, str] = {}
    chosen = os.environ.get("CXX") or os.environ.get("CC")
    if chosen and (architecture := _links_for(chosen)):
        found[architecture] = chosen
    for architecture in ARCHITECTURES.values():
        cross = [f"{architecture}-linux-gnu-{name}" for name in ("g++", "gcc")]
        for name in [*native, *cross] if architecture == platform.machine() else cross:
            if architecture not in found and _links_for(name) == architecture:
                found[architecture] = name
    return found


def require_linkers() -> dict[str, str]:
    if found := find_linkers():
        return found
    raise BadInput("linking kernels needs a C++ compiler that works; install g++, or set CXX")


def install_advice(architecture: str) -> str:
    if architecture == platform.machine():
        return "install g++, or set CXX"
    return f"install g++-{architecture.replace('_', '-')}-linux-gnu"


def _links_for(compiler: str) -> str | None:
    if shutil.which(compiler) is None:
        return None
    with suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "probe.so")
        command = [compiler, "-shared", "-fPIC", "-xassembler", os.devnull, "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, timeout=_PROBE_LIMIT_S)
        return architecture_of(library.read_bytes())
    return None
