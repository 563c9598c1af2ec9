"""`Argument`, under the name by which plugins import it."""

from tunefleet.core.signatures import Argument

__all__ = ["Argument"]
