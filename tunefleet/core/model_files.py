"""The names of a built model's files."""

STOCK_LIBRARY, LOWERED = "model.so", "lowered.json"
SESSION_LIBRARY, SESSION_WEIGHTS = "model_session.so", "model_weights.bin"
EXPORTED = {STOCK_LIBRARY, LOWERED, SESSION_LIBRARY, SESSION_WEIGHTS}
CALLS = "calls.json"
"""The library's `KernelCall`s, for its check. It is not exported."""
