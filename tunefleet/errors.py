"""The errors that reach users. Each message names the cause and the remedy."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple, Self


class Cause(NamedTuple):
    field: str
    cause: str


class TunefleetError(Exception):
    """Shown as one message, without a traceback."""

    exit_code = 1
    http_status = 500


class BadInput(TunefleetError):
    exit_code = 2
    http_status = 422
    causes: Sequence[Cause] = ()
    """For a front end that marks fields, and words its own remedies."""

    @classmethod
    def about(cls, field: str, cause: str, remedy: str = "") -> Self:
        """The remedy may name flags. `field` is one of a job's, or of its workloads'."""
        return cls.of([Cause(field, cause)], f"{cause}; {remedy}" if remedy else cause)

    @classmethod
    def of(cls, causes: Sequence[Cause], message: str) -> Self:
        (error := cls(message)).causes = causes
        return error


class PluginFailed(TunefleetError):
    """A plugin cannot be run. It fails its job, and is not the worker's fault."""

    http_status = 409


class JobFailed(TunefleetError):
    pass


class NotFound(BadInput):
    http_status = 404


class Conflict(TunefleetError):
    """The request is well formed, but the job or cluster is in the wrong state for it."""

    http_status = 409


class TooLarge(BadInput):
    http_status = 413


class TooMany(TunefleetError):
    """The same request may succeed later."""

    http_status = 429


class NoRoom(TunefleetError):
    """The server's disk is full."""

    http_status = 507


class Unreachable(TunefleetError):
    """The server, or something that it depends on, does not answer."""

    exit_code = 3
    http_status = 503
    public = "a service behind the API does not answer; see the API's log"
    """What the API says of it. The message names hosts, and health checks need no token."""


class BoardAway(Unreachable):
    """No work was begun on it, so none is to blame."""


class BoardLost(Unreachable):
    """During some work, which may be the cause."""


class TokenRefused(TunefleetError):
    exit_code = 3
    http_status = 401


class Forbidden(TokenRefused):
    """The token is valid, but its scopes do not reach that far."""

    http_status = 403


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not among the known ones."""
    names = list(known)
    nearest = get_close_matches(word.lower(), names, n=1, cutoff=0.6)
    listing = f"choose from {', '.join(names)}"
    return f"did you mean '{nearest[0]}'? Otherwise {listing}" if nearest else listing
