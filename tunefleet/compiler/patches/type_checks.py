"""Unwraps the methods of `Schedule`.

Upstream, each checks its arguments' types in Python. That takes a quarter of a schedule's time, and
the C++ behind it checks them again.
"""

import inspect

from tvm import s_tir


def skip_type_checks() -> None:
    for name, method in list(vars(s_tir.Schedule).items()):
        if inspect.isfunction(method) and hasattr(method, "__wrapped__"):
            setattr(s_tir.Schedule, name, method.__wrapped__)
