"""Tokens, of which only a hash is stored."""

import hashlib
from collections.abc import Sequence

from sqlalchemy import Text, cast, func, or_, select, update
from sqlalchemy.orm import Session

from tunefleet.errors import Conflict, NotFound
from tunefleet.protocol.access import ADMIN_NAME, TokenSpec
from tunefleet_db.columns import Now, upsert
from tunefleet_db.tables import Token


def add(session: Session, spec: TokenSpec, secret: str) -> Token:
    row = upsert(session, Token).values(
        name=spec.name, digest=_digest(secret), scopes=spec.scopes, created_at=Now()
    )
    if spec.name != ADMIN_NAME and (
        token_id := session.scalar(row.on_conflict_do_nothing().returning(Token.id))
    ):
        return session.get_one(Token, token_id)
    raise Conflict(f"a token has, or had, the name '{spec.name}'; choose another")


def valid(session: Session, secret: str) -> Token | None:
    return session.scalar(select(Token).filter_by(digest=_digest(secret), revoked_at=None))


def oldest(session: Session, after: int, limit: int) -> Sequence[Token]:
    query = select(Token).where(Token.id > after).order_by(Token.id).limit(limit)
    return session.scalars(query).all()


def revoke(session: Session, name_or_id: str) -> None:
    if name_or_id == ADMIN_NAME:
        raise Conflict(
            "the admin token cannot be revoked; restart with a new TUNEFLEET_ADMIN_TOKEN"
        )
    named = update(Token).where(or_(Token.name == name_or_id, cast(Token.id, Text) == name_or_id))
    revoked = named.values(revoked_at=func.coalesce(Token.revoked_at, Now())).returning(Token.id)
    if not (name_or_id.isprintable() and session.scalar(revoked)):
        raise NotFound(f"there is no token {name_or_id!r}; `tunefleet token list` lists them")


def _digest(secret: str) -> str:
    """A token is random and long, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()
