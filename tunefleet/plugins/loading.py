"""Runs plugins in a child, before anything else does."""

import pickle
import re
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import tvm
from tvm import s_tir

from tunefleet.compiler import datatypes, traces
from tunefleet.errors import PluginFailed
from tunefleet.plugins import files
from tunefleet.plugins.declarations import Plugin
from tunefleet.plugins.registry import FOLDER, PluginError, blaming, supplied


def install(plugins: files.PluginSet) -> None:
    # Stock's build function imports every intrinsic, and each new child would wait 20 s for that.
    traces.skip_intrinsics_import()
    supplied.key = files.key_of(plugins)
    seen: list[Plugin] = []
    for file in plugins:
        try:
            with blaming("its code"):
                for plugin in _declared_in(file):
                    if plugin not in seen:
                        seen.append(plugin)
                        _adopt(plugin)
        except PluginError as error:
            raise PluginFailed(f"plugin {file.name}: {error}") from None


def register_with_tvm(plugin: Plugin) -> None:
    for datatype in plugin.datatypes:
        datatypes.register(datatype)
    for name, (description, implementation) in plugin.intrinsics.items():
        s_tir.TensorIntrin.register(name, description, implementation, override=True)


def _declared_in(file: files.PluginFile) -> list[Plugin]:
    if not file.content.startswith(files.PICKLE_MARK):
        return [value for value in vars(_run_source(file)).values() if isinstance(value, Plugin)]
    header, _, pickled = file.content.removeprefix(files.PICKLE_MARK).partition(b"\n")
    if (version := header.decode(errors="replace")[:20]) != files.PYTHON:
        raise PluginError(
            f"it was pickled by Python {version}, and the cluster has {files.PYTHON}; "
            "use that version, or send the plugin as a .py file"
        )
    value = pickle.loads(pickled)
    return [value if isinstance(value, Plugin) else Plugin(initializer=value)]


def _run_source(file: files.PluginFile) -> ModuleType:
    """As a module of its file's name, so that later plugins and scripts can import it."""
    name = re.sub(r"\W", "_", Path(file.name).stem, flags=re.ASCII)[:100] or "plugin"
    while name in sys.modules or find_spec(name):
        name += "_"
    # TVMScript's parser and tracebacks read the source from its file.
    path = Path.cwd() / FOLDER / f"{name}.py"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(file.content)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(file.content, path, "exec", dont_inherit=True), vars(module))
    return module


def _adopt(plugin: Plugin) -> None:
    register_with_tvm(plugin)
    if plugin.initializer is not None:
        _function("initializer", plugin.initializer)()
    hooks = {"f_build": plugin.f_build, "f_export": plugin.f_export}
    _add("the hook", supplied.hooks, {n: _function(n, f) for n, f in hooks.items() if f}.items())
    _add("the operator", supplied.operators, ((each.name, each) for each in plugin.operators))
    _add("inputs for", supplied.inputs, plugin.inputs.items())
    _add("a reference for", supplied.references, plugin.references.items())
    supplied.rules += plugin.rules
    supplied.intrinsics += plugin.intrinsics
    supplied.c_sources += plugin.c_sources


def _function(role: str, given: Callable[..., Any] | str) -> Callable[..., Any]:
    found = tvm.get_global_func(given, allow_missing=True) if isinstance(given, str) else given
    if found is None:
        raise PluginError(
            f"its {role} names '{given}', which is not a registered function; register it with "
            "tvm.register_global_func in the plugin's file or its initializer"
        )
    if not callable(found):
        raise PluginError(f"its {role} is {found!r}; give a function, or a registered one's name")
    return found


def _add(what: str, known: dict[str, Any], new: Iterable[tuple[str, Any]]) -> None:
    for name, value in new:
        if name in known:
            raise PluginError(f"the job's plugins supply {what} '{name}' twice; leave one out")
        known[name] = value
