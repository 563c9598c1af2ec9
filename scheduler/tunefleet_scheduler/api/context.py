"""What routes depend on: the database, children, threads and paging."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request

from tunefleet.local.home import Home
from tunefleet.protocol.children import ChildOptions
from tunefleet.protocol.plugin_files import PluginSet
from tunefleet.protocol.views import Item, Page
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_db.tables import Job
from tunefleet_scheduler.api import disk
from tunefleet_scheduler.api.lanes import SUBMITS, Lanes

_CHILD_MEMORY_BYTES = 4 << 30
_CHILD_PATIENCE_S = 30.0

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Services:
    settings: Settings
    database: Database
    nursery: str
    admin_token: str
    jobs_since: datetime | None = None
    """A temporary cluster runs an older job only once a command waits for it."""
    lanes: Lanes = field(default_factory=Lanes)

    def leaves_alone(self, job: Job) -> bool:
        if self.jobs_since is None or job.finished_at or job.created_at >= self.jobs_since:
            return False
        return job.id not in Home(self.settings).jobs_asked_for()

    @contextmanager
    def child(self, plugins: PluginSet = ()) -> Iterator[Child]:
        """A fresh one for each request, so that one user's script leaves nothing for the next."""
        options = ChildOptions(
            _CHILD_MEMORY_BYTES,
            self.settings.lock_dir,
            patience_s=_CHILD_PATIENCE_S,
            one_of=SUBMITS,
        )
        with disk.reporting_no_room(), Child(self.nursery, options) as child:
            child.use_plugins(plugins)
            yield child


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Context = Annotated[Services, Depends(_services)]


@dataclass(frozen=True)
class Paging:
    limit: Annotated[int, Query(ge=1, le=1000)] = 100
    cursor: Annotated[int | None, Query(ge=0, lt=2**63)] = None

    def page(
        self, rows: Sequence[_Row], key: Callable[[_Row], int], view: Callable[[_Row], Item]
    ) -> Page[Item]:
        """`rows` holds one more than the limit if there is another page."""
        shown = rows[: self.limit]
        following = str(key(shown[-1])) if len(rows) > self.limit else None
        return Page(items=[view(row) for row in shown], next=following)


Paged = Annotated[Paging, Depends()]
Text = Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]*$")]
