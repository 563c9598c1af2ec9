"""Schedule traces as plain JSON, which services pass on without loading TVM."""

import json
from typing import Any

TraceJson = list[Any]
"""`[instructions, decisions]`, as stock TVM writes a trace, in plain JSON values."""

EMPTY_TRACE: TraceJson = [[], []]


def is_trace(trace: TraceJson) -> bool:
    if len(trace) != 2 or not all(isinstance(part, list) for part in trace):
        return False
    try:
        json.dumps(trace, allow_nan=False)
    except (TypeError, ValueError):
        return False
    instructions, decisions = trace
    return all(
        isinstance(item, list) and [type(field) for field in item] == [str, list, list, list]
        for item in instructions
    ) and all(
        isinstance(item, list) and len(item) == 2 and item[0] in range(len(instructions))
        for item in decisions
    )
