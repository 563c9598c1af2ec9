"""The names of a built model's files."""

STOCK_LIBRARY, LOWERED = "model.so", "lowered.json"
SESSION_LIBRARY, SESSION_WEIGHTS = "model_session.so", "model_weights.bin"
PROFILE, GPU_PORTS = "profile.json", "model_ports.json"
EXPORTED = {STOCK_LIBRARY, LOWERED, SESSION_LIBRARY, SESSION_WEIGHTS, PROFILE, GPU_PORTS}
FOR_THE_CHECK = "check."
"""The start of the names of those that are not exported."""
LANDMARKS, LISTING = f"{FOR_THE_CHECK}landmarks.json", f"{FOR_THE_CHECK}listing.json"


def reference_for(probe: int) -> str:
    return f"{FOR_THE_CHECK}reference{probe}.so"
