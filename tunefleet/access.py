"""Tokens and what their scopes allow."""

import re
import secrets
from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import Field, field_validator

from tunefleet.spec import Label, Strict

Scope = Literal["read", "submit", "code", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
"""Each allows all that those before it do."""

ADMIN_NAME = "admin"
"""The name of the token that the server is started with."""


def new_token() -> str:
    return f"tf_{secrets.token_hex(24)}"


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
