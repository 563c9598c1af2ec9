"""What the plugins of this process supply. A process has one set of them for life."""

import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from tunefleet.core import dtypes
from tunefleet.core.dtypes import CustomType

FOLDER = "tunefleet-plugins"
_OUR_PACKAGES = ("tunefleet", "tunefleet_workers")


@dataclass
class Supplied:
    key: str = ""
    hooks: dict[str, Callable[..., Any]] = field(default_factory=dict)
    operators: dict[str, Mapping[str, Callable[..., Any]]] = field(default_factory=dict)
    """The implementations of each, by name."""
    rules: list[Any] = field(default_factory=list)
    intrinsics: list[str] = field(default_factory=list)
    datatypes: dict[str, CustomType] = field(default_factory=dict)
    c_sources: list[str] = field(default_factory=list)
    inputs: dict[str, Callable[..., Any]] = field(default_factory=dict)
    references: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def datatype_of(self, dtype: str) -> CustomType | None:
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


def callable_name(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def _is_ours(step: tuple[FrameType, int]) -> bool:
    return str(step[0].f_globals.get("__name__")).partition(".")[0] in _OUR_PACKAGES


def _traceback_of(error: BaseException) -> str:
    """From the plugin's first frame on, and without the worker's scratch folder."""
    report = traceback.TracebackException.from_exception(error)
    ours = itertools.takewhile(_is_ours, traceback.walk_tb(error.__traceback__))
    del report.stack[: len(list(ours))]
    text = "".join(report.format())
    return text.replace(f"{Path.cwd() / FOLDER}/", "").strip()
