"""Sends a plugin that is an object in the user's own process."""

import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from tunefleet.errors import BadInput
from tunefleet.protocol.plugin_files import PICKLE_MARK, PYTHON, PluginFile

_ON_EVERY_WORKER = ("tunefleet", "tvm", "tvm_ffi")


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
