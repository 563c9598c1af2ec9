"""Routes under /v1/tokens."""

import logging

from fastapi import APIRouter, Depends, Request

from tunefleet.protocol.access import TokenSpec, new_token
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import NewToken, Page, TokenView
from tunefleet.service import logs
from tunefleet_db.queries import tokens
from tunefleet_db.tables import Token
from tunefleet_scheduler.api import bodies, callers
from tunefleet_scheduler.api.context import Context, Paged

_MAX_BODY_BYTES = 1 << 20

router = APIRouter(prefix="/tokens", tags=["tokens"], dependencies=[Depends(callers.admin)])

log = logging.getLogger(__name__)


@router.post("", status_code=201, openapi_extra=bodies.described_as("TokenSpec"))
async def create_token(context: Context, request: Request) -> NewToken:
    """The answer is the only place where the token itself appears."""
    async with bodies.received(context, request, _MAX_BODY_BYTES) as body:
        spec, secret = parse(TokenSpec, bodies.as_json(body, "the request")), new_token()

    def store() -> TokenView:
        with context.database.write(notify=False) as session:
            return _view(tokens.add(session, spec, secret))

    stored = await context.lanes.tokens.run(store)
    with logs.about(token=spec.name):
        log.info("a token was created")
    return NewToken(**stored.model_dump(), token=secret)


@router.get("")
def list_tokens(context: Context, paging: Paged) -> Page[TokenView]:
    """Revoked ones too, but not the admin token that the server was started with."""
    with context.database.read() as session:
        found = tokens.oldest(session, paging.cursor or 0, paging.limit + 1)
        return paging.page(found, lambda token: token.id, _view)


@router.delete("/{name}", status_code=204)
async def revoke_token(context: Context, name: str) -> None:
    """By its name or its id. Its jobs carry on."""

    def revoke() -> None:
        with context.database.write(notify=False) as session:
            tokens.revoke(session, name)

    await context.lanes.tokens.run(revoke)
    with logs.about(token=name):
        log.info("a token was revoked")


def _view(token: Token) -> TokenView:
    return TokenView(
        id=str(token.id),
        name=token.name,
        scopes=token.scopes,
        created_at=token.created_at,
        revoked_at=token.revoked_at,
    )
