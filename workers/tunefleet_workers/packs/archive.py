"""Writes a pack: a shell script, followed by an archive of all that it runs."""

import importlib.metadata
import os
import pickle
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tunefleet
import tunefleet_workers
from tunefleet.errors import BadInput
from tunefleet.host import processes

MAX_BYTES = 64 << 20

_RUNNER_NEEDS = (
    "apache-tvm",
    "cuda-pathfinder",
    "ml_dtypes",
    "psutil",
    "pyelftools",
    "pydantic-settings",
)
_INVENTORY = "tunefleet_workers.packs.inventory"
_PYTHON = f"python{sysconfig.get_python_version()}"
_SCRIPT = f"""#!/bin/sh
# One of tunefleet's packs. See: sh THIS_FILE --help
set -eu
export PACK_STARTED="$(date +%s.%N)"
export HOSTS_LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:-}}" HOSTS_PYTHONPATH="${{PYTHONPATH:-}}"
pack=$(mktemp -d)
trap 'rm -rf "$pack"' EXIT
trap 'exit 130' INT TERM
tail -n +$(($(grep -anm 1 '^exit$' "$0" | cut -d : -f 1) + 1)) "$0" | tar -xzf - -C "$pack"
export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$pack/lib"
export PYTHONPATH="$pack/packages"
unset PYTHONHOME
# The pack's own Python needs a C library as new as that of the host which packed it.
python=$pack/bin/{_PYTHON}
"$python" -c 'import ctypes' 2> /dev/null || python=$(command -v {_PYTHON}) || {{
    echo "FAIL  the pack's Python does not start here; install {_PYTHON}, or pack on an older host"
    exit 1
}}
# In the background, so that a signal to this shell can be passed on.
"$python" -P -m tunefleet_workers.packs.PROGRAM "$pack/contents" "$@" &
trap 'kill $!; wait $!; exit' INT TERM HUP
wait $!
exit
"""
_NOT_AT_RUN_TIME = re.compile(
    r"(^|/)(__pycache__|tests?|include|src|3rdparty|idlelib|ensurepip|(site|dist)-packages)/"
    r"|(^|/)config-3|/libtvm_compiler\.|\.(a|pyi)$"
)
_ON_EVERY_HOST = re.compile(r"(ld-.*|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|cuda))[-.]")

Files = Iterator[tuple[str, Path]]
"""Each with its name in the archive."""


def write_pack(path: Path, program: str, contents: Mapping[str, object], with_cuda: bool) -> int:
    """It runs this package of `packs`. Returns its size. Only a whole pack replaces a file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        for name, content in contents.items():
            Path(scratch, name).write_bytes(pickle.dumps(content))
        files = {f"contents/{name}": Path(scratch, name) for name in contents} | _runtime(with_cuda)
        with (packed := Path(scratch, "pack")).open("wb") as output:
            output.write(_SCRIPT.replace("PROGRAM", program).encode())
            with tarfile.open(
                fileobj=output, mode="w:gz", compresslevel=6, dereference=True
            ) as tar:
                for name, file in sorted(files.items()):
                    tar.add(file, name, filter=_anonymous)
        if (size := packed.stat().st_size) >= MAX_BYTES:
            raise BadInput(
                f"the pack would take {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}; "
                "give fewer candidates, architectures or operators"
            )
        packed.chmod(0o755)
        packed.replace(path)
    return size


def require_own_architecture(architecture: str) -> None:
    if architecture != platform.machine():
        raise BadInput(
            f"a pack holds this machine's Python, which is for {platform.machine()}; "
            f"pack on a machine that is {architecture}"
        )


def read_contents(folder: Path) -> dict[str, Any]:
    return {path.name: pickle.loads(path.read_bytes()) for path in sorted(folder.iterdir())}


def seconds_since_start() -> float:
    """With the time that unpacking took."""
    return time.time() - float(os.environ["PACK_STARTED"].removesuffix("%N"))


def hosts_environment() -> dict[str, str]:
    """As it was before the pack changed it."""
    return os.environ | {n: os.environ[f"HOSTS_{n}"] for n in ("LD_LIBRARY_PATH", "PYTHONPATH")}


def _runtime(with_cuda: bool) -> dict[str, Path]:
    files = {f"bin/{_PYTHON}": Path(sys.executable).resolve()}
    files.update(_tree(f"lib/{_PYTHON}", Path(sysconfig.get_path("stdlib"))))
    for package in (tunefleet, tunefleet_workers):
        files.update(_tree(f"packages/{package.__name__}", Path(package.__path__[0])))
    for name in _RUNNER_NEEDS:
        files.update(_distribution(name))
    packed = {file.resolve() for file in files.values()}
    command = processes.python_module(_INVENTORY, "cuda" if with_cuda else "cpu")
    for library in map(Path, subprocess.check_output(command, text=True).splitlines()):
        if library not in packed and not _ON_EVERY_HOST.match(library.name):
            files.update(_under_each_name(library))
    return files


def _tree(prefix: str, folder: Path) -> Files:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _NOT_AT_RUN_TIME.search(f"{name}/")]
        for file in (Path(parent, name) for name in names):
            if file.exists() and not _NOT_AT_RUN_TIME.search(file.name):
                yield f"{prefix}/{file.relative_to(folder)}", file


def _distribution(name: str) -> Files:
    """With what it requires, and its metadata, by which TVM finds its libraries."""
    distribution = importlib.metadata.distribution(name)
    for file in distribution.files or ():
        if file.parts[0] != ".." and not _NOT_AT_RUN_TIME.search(str(file)):
            yield f"packages/{file}", Path(file.locate())
    for requirement in distribution.requires or ():
        if "extra" not in requirement:
            # One that is missing is for another platform.
            with suppress(importlib.metadata.PackageNotFoundError):
                yield from _distribution(re.split(r"[^\w.-]", requirement)[0])


def _under_each_name(library: Path) -> Files:
    """It was asked for by a shorter name, which is a link to it."""
    links = [file for file in library.parent.glob("*.so.*") if file.resolve() == library]
    for file in links or [library]:
        yield f"lib/{file.name}", library


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
