"""Runs a model with a pause at each landmark. It is for tunefleet's check, and may change."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tunefleet_runtime import native
from tunefleet_runtime.errors import RunFailed
from tunefleet_runtime.session import Session

AtLandmark = Callable[[int, native.Array], None]
"""It gets the landmark's number, and a view of its tensor, which it may change."""


def run_observed(session: Session, feed: Mapping[str, Any], at_landmark: AtLandmark) -> list[Any]:
    raised: list[BaseException] = []

    def observe(number: int, tensors: Any) -> int:
        try:
            at_landmark(number, tensors.contents.items[0].view())
        except BaseException as error:
            raised.append(error)
        return len(raised)

    run = partial(session._loaded.run, observer=native.Observer(observe))
    try:
        return session._run(None, feed, run, session._output_names)
    except RunFailed as error:
        raise (raised[0] if raised else error) from None
