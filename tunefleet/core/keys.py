"""Keys by which equal values are found again. They are stored, so they must never change."""

import hashlib
import json


def content_key(value: object) -> str:
    """A stable key for a JSON value, such as a trace."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()
