"""What a session raises."""


class Error(Exception):
    pass


class CannotLoad(Error):
    """A file is missing or damaged, or the model was built for another CPU."""


class InvalidArgument(Error, ValueError):
    """A wrong name, shape or type, or an index out of range."""


class RunFailed(Error, RuntimeError):
    """Such as for lack of memory."""
