"""Runs a model with a pause after each kernel. It is for tunefleet's check, and may change."""

from collections.abc import Callable, Mapping
from typing import Any

from tunefleet_runtime import native
from tunefleet_runtime.errors import RunFailed
from tunefleet_runtime.session import Session

AfterCall = Callable[[int, list[native.Array]], None]
"""It gets the call's number, and views of the kernel's tensors. It may change the result."""


def run_observed(session: Session, feed: Mapping[str, Any], after_call: AfterCall) -> list[Any]:
    raised: list[BaseException] = []

    def observe(number: int, arguments: Any) -> int:
        try:
            after_call(number, [tensor.view() for tensor in arguments.contents.each()])
        except BaseException as error:
            raised.append(error)
        return len(raised)

    try:
        return session._run(None, feed, native.Observer(observe))
    except RunFailed as error:
        raise (raised[0] if raised else error) from None
