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

from tunefleet.compiler.extensions import FOLDER, PluginError, blaming, supplied
from tunefleet.compiler.patches.intrinsics_package import skip_intrinsics_import
from tunefleet.errors import PluginFailed
from tunefleet.plugins.declarations import Plugin
from tunefleet.protocol.plugin_files import PICKLE_MARK, PYTHON, PluginFile, PluginSet, key_of


def install(plugins: PluginSet) -> None:
    # Stock's build function imports every intrinsic, and each new child would wait 20 s for that.
    skip_intrinsics_import()
    supplied.key = key_of(plugins)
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


def _declared_in(file: PluginFile) -> list[Plugin]:
    if not file.content.startswith(PICKLE_MARK):
        return [value for value in vars(_run_source(file)).values() if isinstance(value, Plugin)]
    header, _, pickled = file.content.removeprefix(PICKLE_MARK).partition(b"\n")
    if (version := header.decode(errors="replace")[:20]) != PYTHON:
        raise PluginError(
            f"it was pickled by Python {version}, and the cluster has {PYTHON}; "
            "use that version, or send the plugin as a .py file"
        )
    value = pickle.loads(pickled)
    return [value if isinstance(value, Plugin) else Plugin(initializer=value)]


def _run_source(file: PluginFile) -> ModuleType:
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
    plugin.register()
    if plugin.initializer is not None:
        _function("initializer", plugin.initializer)()
    hooks = {"f_build": plugin.f_build, "f_export": plugin.f_export}
    _add("the hook", supplied.hooks, {n: _function(n, f) for n, f in hooks.items() if f}.items())
    _add(
        "the operator",
        supplied.operators,
        ((each.name, each.implementations) for each in plugin.operators),
    )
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
