"""Compiles the plugins' C sources, once for each process."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tunefleet.compiler.extensions import PluginError, supplied

# Hidden, so that a kernel's calls go straight to them and not through a table.
_OPTIONS = ("-x", "c", "-O2", "-fPIC", "-fvisibility=hidden", "-c")


@cache
def objects(compiler: str | None) -> tuple[str, ...]:
    return tuple(
        compile_object(source, f"c_source_{number}", compiler)
        for number, source in enumerate(supplied.c_sources, start=1)
    )


def compile_object(source: str, name: str, compiler: str | None) -> str:
    """The file lasts as long as this child's scratch folder."""
    folder = Path(tempfile.mkdtemp())
    (folder / f"{name}.c").write_text(source, encoding="utf-8")
    _run(compiler, [*_OPTIONS, f"{name}.c"], folder)
    return str(folder / f"{name}.o")


def link_objects(
    others: Sequence[str], library: Path, compiler: str | None, options: Sequence[str] = ()
) -> None:
    files = [*others, *objects(compiler)]
    # The empty input keeps the compiler content when there is nothing else.
    arguments = ["-shared", "-fPIC", *options, *files, "-xassembler", os.devnull, "-lm"]
    _run(compiler, [*arguments, "-o", library.name], library.parent)


def _run(compiler: str | None, arguments: Sequence[str], folder: Path) -> None:
    command = [compiler or os.environ.get("CXX") or "c++", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise PluginError(f"{command[0]} cannot be run ({error.strerror}); install g++") from None
    if done.returncode:
        raise PluginError(f"a plugin's C code does not compile or link:\n{done.stderr[:3000]}")
