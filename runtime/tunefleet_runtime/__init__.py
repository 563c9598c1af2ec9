"""Runs the models that tunefleet exports, with the calls of onnxruntime's `InferenceSession`."""

from pathlib import Path

from tunefleet_runtime.errors import CannotLoad, Error, InvalidArgument, RunFailed
from tunefleet_runtime.session import ModelMetadata, NodeArg, Session, State

__all__ = [
    "CannotLoad",
    "Error",
    "InvalidArgument",
    "ModelMetadata",
    "NodeArg",
    "RunFailed",
    "Session",
    "State",
    "get_include",
]


def get_include() -> str:
    """The folder that holds `tunefleet.h`."""
    return str(Path(__file__).with_name("include"))
