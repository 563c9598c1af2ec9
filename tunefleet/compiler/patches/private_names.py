"""Reads what TVM offers only under private names.

Upstream, the names that a printed script may use, and the functions that a `LocalBuilder` or a
`LocalRunner` was given, have no public accessor.
"""

from typing import Any

from tvm.script.parser.core.entry import _default_globals


def script_globals() -> dict[str, Any]:
    """`T`, `I` and the others that a printed script uses without importing them."""
    return dict(_default_globals())


def builder_hooks(builder: Any) -> dict[str, Any]:
    """On the builder itself, `f_build` is TVM's wrapper of its `build` method."""
    return {name: getattr(builder._inst, name) for name in ("initializer", "f_build", "f_export")}


def runner_initializer(runner: Any) -> Any:
    return runner.pool._initializer
