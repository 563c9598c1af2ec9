"""A client's hold on its cluster, which lasts when the home's cluster stops or is replaced."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, Self, TypeVar

from tunefleet.client.connection import Connection
from tunefleet.client.servers import find_server, no_cluster
from tunefleet.errors import Unreachable
from tunefleet.local.home import ClusterBusy, Home, Running
from tunefleet.protocol.views import JobView
from tunefleet.service.settings import Settings

_Result = TypeVar("_Result")

Starter = Callable[[Settings], AbstractContextManager[Callable[[], None]]]
"""Runs the embedded cluster, or raises `ClusterBusy`. It yields a check to call now and then."""


class Attachment:
    """It connects on first use. With `start`, it runs the embedded cluster if there is none."""

    def __init__(
        self,
        settings: Settings,
        start: Starter | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.settings, self.say = settings, say
        self._start, self._home = start, Home(settings)
        self._resources = ExitStack()
        self._connection: Connection | None = None
        self._visited: Running | None = None
        self._check_own: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: Any) -> None:
        self._connection = self._check_own = None
        self._resources.__exit__(*raised)

    def close(self) -> None:
        """A later call connects again."""
        self.__exit__(None, None, None)

    @property
    def connection(self) -> Connection:
        while self._connection is None:
            if found := self._resources.enter_context(find_server(self.settings)):
                self._connection, self._visited = found
            elif self._start is None:
                raise no_cluster(self.settings)
            else:
                with suppress(ClusterBusy):
                    self._check_own = self._resources.enter_context(self._start(self.settings))
        return self._connection

    @property
    def is_own(self) -> bool:
        return self._check_own is not None

    @property
    def is_temporary(self) -> bool:
        """Whether the cluster stops with the command that started it, be it this one or another."""
        return self._visited is not None and self._visited.temporary

    def check(self) -> None:
        """Restart what has died in its own cluster."""
        if self._check_own is not None:
            self._check_own()

    def call(self, request: Callable[[Connection], _Result]) -> _Result:
        """If the home's cluster has stopped, this asks its successor, or becomes that."""
        while True:
            connection = self.connection
            try:
                return request(connection)
            except Unreachable:
                if not self._move_on():
                    raise

    def poll(self, job_id: str) -> JobView:
        """For a job that is waited for, which a temporary cluster then runs, however old it is."""

        def ask(connection: Connection) -> JobView:
            if self.is_temporary:
                self._home.ask_for(job_id)
            return connection.job(job_id)

        return self.call(ask)

    def _move_on(self) -> bool:
        left = self._visited
        if left is None or (successor := self._home.running()) == left:
            return False
        stopped = f"the cluster in {self._home.path} has stopped"
        # `up` may be about to start again, and would find the home taken.
        if successor is None and not (left.temporary and self._start):
            raise Unreachable(f"{stopped}; start it again with `tunefleet up`")
        self.say(f"Carrying on with a new cluster, since {stopped}.")
        self.close()
        # The job is in that database, and for the class of those cores.
        inherited = {"database_url": left.database_url, "cores": left.cores or self.settings.cores}
        self.settings = self.settings.model_copy(update=inherited)
        return True
