"""Tokens and what their scopes allow."""

import hmac
import re
import secrets
import time
from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import Field, field_validator

from tunefleet.protocol.fields import Label
from tunefleet.protocol.validation import Strict

Scope = Literal["read", "submit", "code", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
"""Each allows all that those before it do."""

ADMIN_NAME = "admin"
"""The name of the token that the server is started with."""
TICKET_LIFE_S = 3600


def new_token() -> str:
    return f"tf_{secrets.token_hex(24)}"


def new_ticket(admin_token: str, now: float) -> str:
    """For a sign-in link. It stands for the admin token, but soon expires, as links get logged."""
    return _ticket(admin_token, int(now + TICKET_LIFE_S))


def is_valid_ticket(given: str, admin_token: str, now: float) -> bool:
    if not (match := re.fullmatch(r"tf_link_([0-9]{1,12})_[0-9a-f]+", given)):
        return False
    return now < int(match[1]) and hmac.compare_digest(given, _ticket(admin_token, int(match[1])))


def _ticket(admin_token: str, expires_at: int) -> str:
    signature = hmac.digest(admin_token.encode(), f"sign-in {expires_at}".encode(), "sha256")
    return f"tf_link_{expires_at}_{signature[:16].hex()}"


def sign_in_link(url: str, admin_token: str) -> str:
    """After the `#`, so that no browser sends it, and no proxy logs it."""
    return f"{url.rstrip('/')}/#sign-in={new_ticket(admin_token, time.time())}"


def allows(held: Iterable[Scope], wanted: Scope) -> bool:
    return any(SCOPES.index(scope) >= SCOPES.index(wanted) for scope in held)


class TokenSpec(Strict):
    name: Label
    scopes: list[Scope] = Field(["submit"], min_length=1, max_length=len(SCOPES))

    @field_validator("name")
    @classmethod
    def _fits_in_a_path(cls, name: str) -> str:
        if not re.fullmatch(r"[^\W\d][\w.@ -]*", name):
            raise ValueError("start with a letter, and go on with letters, digits and . _ @ -")
        return name
