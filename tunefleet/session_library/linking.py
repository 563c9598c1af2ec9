"""Links a model's kernels, its program and the executor in `c/` into one library."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tunefleet_runtime
from tunefleet.compiler import c_sources
from tunefleet.core.model_program import Program
from tunefleet.session_library.instructions import needed_features
from tunefleet.session_library.translation import Translated, translate

_SOURCES = Path(__file__).with_name("c")
_AS_C = (
    *("-x", "c", "-std=gnu11", "-D_GNU_SOURCE", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-I", str(_SOURCES), "-I", tunefleet_runtime.get_include()),
)
# Nothing but the entries are seen from outside, so the library mixes with no other, nor with TVM.
_EXPORTS = "{ global: tunefleet_model_v1; tunefleet_states_v1; tunefleet_clock; local: *; };"
_LINKING = ("-shared", "-static-libgcc", "-Wl,--as-needed,-z,defs,-z,noexecstack,--strip-debug")


def link_session(
    program: Program,
    symbols: Mapping[str, str],
    weights: tuple[int, bytes],
    objects: Sequence[Path],
    target: dict[str, Any],
    linker: str | None,
    path: Path,
) -> Translated:
    """`symbols` has that of each function, and `weights` the size and the stamp of their file."""
    translated, folder = translate(program, symbols), path.parent
    features, cores = needed_features(objects, target), target.get("num-cores", 1)
    (folder / "program.c").write_text(translated.tables.source(program, weights, features, cores))
    (folder / "exports.map").write_text(_EXPORTS)
    others: list[str | Path] = [_executor(linker), *objects, *c_sources.objects(linker)]
    options = [*_LINKING, "-Wl,--version-script=exports.map"]
    _run(linker, [*options, *_AS_C, "program.c", "-x", "none", *others, "-lm", "-o", path], folder)
    return translated


@cache
def _executor(compiler: str | None) -> Path:
    """For any CPU of its architecture. It lasts as long as this child's scratch folder."""
    folder = Path(tempfile.mkdtemp())
    (folder / "executor.c").write_text(
        "".join(f'#include "{each.name}"\n' for each in sorted(_SOURCES.glob("*.c")))
    )
    _run(compiler, [*_AS_C, "-O1", "-fno-strict-aliasing", "-c", "executor.c"], folder)
    return folder / "executor.o"


def _run(compiler: str | None, arguments: Sequence[str | Path], folder: Path) -> None:
    command = [compiler or os.environ.get("CXX") or "c++", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} cannot build the model's library:\n{done.stderr[:3000]}")
