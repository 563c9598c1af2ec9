"""Plugins as they are uploaded: Python source, or a pickle behind a line that names its Python."""

import hashlib
import sys
from typing import NamedTuple

from tunefleet.core.keys import content_key
from tunefleet.errors import BadInput

PICKLE_MARK = b"tunefleet-pickle "
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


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
