"""JSON for traces, which cross the database and the broker several times each.

Pydantic's codec writes several times quicker than the standard library's, which takes over for
what Pydantic's refuses: half of a surrogate pair, or very deep nesting.
"""

import json
from typing import Any

import pydantic_core


def dumps(value: object) -> str:
    try:
        return pydantic_core.to_json(value).decode()
    except ValueError:
        return json.dumps(value)


def loads(text: str | bytes) -> Any:
    try:
        return pydantic_core.from_json(text)
    except (ValueError, TypeError):
        return json.loads(text)
