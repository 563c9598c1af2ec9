import time
from collections.abc import Callable
from typing import Any

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.4


def wait_for(condition: Callable[[], Any], what: str, timeout_s: float = 120) -> Any:
    """Returns the condition's first true value.

    It asks less often as time passes, since asking takes the cores from what it waits for.
    """
    deadline, pause_s = time.monotonic() + timeout_s, _FIRST_PAUSE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause_s)
        pause_s = min(1.3 * pause_s, _LONGEST_PAUSE_S)
    return value
