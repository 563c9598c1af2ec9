"""Who is asking, and what they may do."""

import hmac
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from tunefleet.errors import Forbidden, TokenRefused
from tunefleet.protocol import access
from tunefleet_db.queries import tokens
from tunefleet_db.tables import Job
from tunefleet_scheduler.api.context import Context, Services

_REMEDY = "`tunefleet token show` on the server prints the admin token"

_bearer = HTTPBearer(auto_error=False)


@dataclass(frozen=True)
class Caller:
    name: str
    scopes: list[access.Scope]
    secret: str = field(repr=False)

    def confirm(self, context: Services) -> None:
        """For a request that has lasted, since its token may have been revoked or have expired."""
        _holder_of(context, self.secret)

    def require(self, scope: access.Scope, purpose: str) -> None:
        if not access.allows(self.scopes, scope):
            raise Forbidden(
                f"{purpose} needs the '{scope}' scope, and token '{self.name}' has only "
                f"{', '.join(self.scopes)}; ask an admin for a token that has it"
            )

    def require_control_of(self, job: Job) -> None:
        if job.token_name != self.name:
            self.require("admin", f"changing a job of token '{job.token_name}'")


async def identify(
    context: Context, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    if given is None:
        raise TokenRefused(
            "no token was sent; set TUNEFLEET_TOKEN, "
            f"or send 'Authorization: Bearer TOKEN' ({_REMEDY})"
        )
    return await context.lanes.checks.run(_holder_of, context, given.credentials)


def _holder_of(context: Services, secret: str) -> Caller:
    is_admins = hmac.compare_digest(secret.encode(), context.admin_token.encode())
    if is_admins or access.is_valid_ticket(secret, context.admin_token, time.time()):
        return Caller(access.ADMIN_NAME, ["admin"], secret)
    with context.database.read() as session:
        if token := tokens.valid(session, secret):
            return Caller(token.name, token.scopes, secret)
    raise TokenRefused(f"the token was refused; set TUNEFLEET_TOKEN to a valid one ({_REMEDY})")


async def submitter(caller: Annotated[Caller, Depends(identify)]) -> Caller:
    caller.require("submit", "this request")
    return caller


async def admin(caller: Annotated[Caller, Depends(identify)]) -> None:
    caller.require("admin", "this request")


Reader = Annotated[Caller, Depends(identify)]
Submitter = Annotated[Caller, Depends(submitter)]
