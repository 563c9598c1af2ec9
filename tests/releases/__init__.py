"""Holds today's code to what each release promised, and to what users stored with it."""

from pathlib import Path

RELEASES = ("1a50e0e",)
"""One commit each. After adding one, run `python -m tests.releases.record COMMIT`."""
RECORDED = Path(__file__).with_name("recorded")
