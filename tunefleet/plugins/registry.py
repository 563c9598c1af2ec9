"""What the plugins of this process supply. A process has one set of them for life."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet import dtypes
from tunefleet.plugins.declarations import Datatype, Operator

FOLDER = "tunefleet-plugins"


@dataclass
class Supplied:
    key: str = ""
    hooks: dict[str, Callable[..., Any]] = field(default_factory=dict)
    operators: dict[str, Operator] = field(default_factory=dict)
    rules: list[Any] = field(default_factory=list)
    intrinsics: list[str] = field(default_factory=list)
    datatypes: dict[str, Datatype] = field(default_factory=dict)
    c_sources: list[str] = field(default_factory=list)
    inputs: dict[str, Callable[..., Any]] = field(default_factory=dict)
    references: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def datatype_of(self, dtype: str) -> Datatype | None:
        return self.datatypes.get(dtypes.custom_name(dtype) or "")


supplied = Supplied()


class PluginError(Exception):
    """A plugin is at fault. If it raised, the text has its own traceback."""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"{what} raised:\n{_traceback_of(error)}") from None


def _is_ours(file: str) -> bool:
    """Not by its folder alone, since a user's may be called tunefleet too."""
    return re.search(r"/tunefleet(/plugins|/compiler|_workers|_scheduler)/", file) is not None


def _traceback_of(error: BaseException) -> str:
    """From the plugin's first frame on, and without the worker's scratch folder."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and _is_ours(report.stack[0].filename):
        del report.stack[0]
    text = "".join(report.format())
    return text.replace(f"{Path.cwd() / FOLDER}/", "").strip()
