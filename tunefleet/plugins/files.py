"""Plugins as they are uploaded: Python source, or a pickle behind a line that names its Python."""

import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tunefleet.errors import BadInput
from tunefleet.kernel import content_key

PICKLE_MARK = b"tunefleet-pickle "
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_ON_EVERY_WORKER = ("tunefleet", "tvm", "tvm_ffi")


class PluginFile(NamedTuple):
    name: str
    content: bytes

    @property
    def id(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


PluginSet = tuple[PluginFile, ...]
"""In the order in which they run."""


def key_of(plugins: PluginSet) -> str:
    """Part of each workload's key. Empty for no plugins."""
    return content_key([plugin.id for plugin in plugins]) if plugins else ""


def from_source(name: str, content: bytes) -> PluginFile:
    if name.lower().endswith(".c"):
        text = content.decode("utf-8-sig", errors="replace")
        source = f"import tunefleet\nplugin = tunefleet.Plugin(c_sources=[{text!r}])\n"
        return PluginFile(name, source.encode())
    if not name.lower().endswith(".py"):
        raise BadInput(f"plugin {name} is neither a .py nor a .c file")
    return PluginFile(name, content)


def from_object(name: str, value: object) -> PluginFile:
    """Code from the user's own modules goes with it, since no worker could import that."""
    import cloudpickle

    with ExitStack() as stack:
        for module in _own_modules():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickled = cloudpickle.dumps(value)
        except Exception as error:
            raise BadInput(
                f"plugin {name} cannot be pickled ({error}); make that object inside one of its "
                "functions, or put the plugin in a .py file"
            ) from None
    return PluginFile(name, PICKLE_MARK + f"{PYTHON}\n".encode() + pickled)


def _own_modules() -> Iterator[ModuleType]:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and module.__name__ == name and name.partition(".")[0] not in _ON_EVERY_WORKER:
            path = Path(file)
            if path.suffix == ".py" and not any(map(path.is_relative_to, installed)):
                yield module
