"""Builds and links, through the plugins' own functions where they supply any."""

import tarfile
import tempfile
from pathlib import Path
from typing import Any

import tvm

from tunefleet.compiler import c_sources, datatypes
from tunefleet.compiler.extensions import PluginError, blaming, supplied
from tunefleet.formats.shared_libraries import is_shared_library

_ONLY_C_LIBRARIES = ["-nodefaultlibs", "-Wl,--as-needed", "-lm", "-lc", "-lgcc"]
"""Reading C++'s as well would take a third of the linker's time."""


def compile_module(module: tvm.IRModule, target: dict[str, Any], hooked: bool = True) -> Any:
    module = datatypes.lower(module)
    if not hooked or "f_build" not in supplied.hooks:
        return tvm.tirx.build(module, target=target)
    with blaming("the plugin's f_build"):
        built = supplied.hooks["f_build"](module, tvm.target.Target(target), None)
    if not hasattr(built, "export_library"):
        raise PluginError(f"the plugin's f_build returned {built!r:.60}; return the built module")
    return built


def link(built: Any, linker: str | None, hooked: bool = True, **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")
        if hooked and "f_export" in supplied.hooks:
            _link_exported(_export(built), path, linker)
        else:
            addons = list(c_sources.objects(linker))
            if built.kind == "llvm" and not (addons or built.imports or supplied.hooks):
                options.setdefault("options", _ONLY_C_LIBRARIES)
            built.export_library(
                str(path), workspace_dir=folder, cc=linker, addons=addons, **options
            )
        return path.read_bytes()


def _export(built: Any) -> Path:
    with blaming("the plugin's f_export"):
        artifact = supplied.hooks["f_export"](built)
    if not isinstance(artifact, str | Path) or not Path(artifact).is_file():
        raise PluginError(f"the plugin's f_export returned {artifact!r:.60}; return a file's path")
    return Path(artifact).absolute()


def _link_exported(artifact: Path, library: Path, linker: str | None) -> None:
    """Stock's function gives an archive of objects, which its runner would link."""
    content = artifact.read_bytes()
    if is_shared_library(content):
        library.write_bytes(content)
    elif tarfile.is_tarfile(artifact):
        parts: list[Path] = []
        with tarfile.open(artifact) as archive:
            for member in archive:
                if file := archive.extractfile(member):
                    parts.append(library.with_name(f"{len(parts)}-{Path(member.name).name}"))
                    parts[-1].write_bytes(file.read())
        c_sources.link_objects(list(map(str, parts)), library, linker)
    else:
        c_sources.link_objects([str(artifact)], library, linker)
    artifact.unlink()
