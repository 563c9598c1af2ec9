"""What a job brings of its own. Importing this needs neither TVM nor NumPy."""

from tunefleet.plugins.declarations import Datatype, Operator, Plugin

__all__ = ["Datatype", "Operator", "Plugin"]
