"""Names the variables that hold a model's own values, so that its kernels can be checked alone."""

import re

from tunefleet.core.model_plan import Layout

_NAME = re.compile(r"value(\d+)_(plain|channels_last)")


def name_for(number: int, layout: Layout = "plain") -> str:
    """For the value of this number in the plan's `values`."""
    return f"value{number}_{layout}"


def read(name: str) -> tuple[int, Layout] | None:
    """TVM adds a suffix to a name that is taken."""
    if (match := _NAME.match(name)) is None:
        return None
    return int(match[1]), "plain" if match[2] == "plain" else "channels_last"
