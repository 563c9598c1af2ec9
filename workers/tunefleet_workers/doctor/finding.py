"""What a check reports."""

from typing import Literal

from pydantic import BaseModel


class Finding(BaseModel):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    """Unless it is ok, this ends with the remedy."""


def ok(check: str, detail: str) -> Finding:
    return Finding(check=check, status="ok", detail=detail)


def warning(check: str, detail: str) -> Finding:
    return Finding(check=check, status="warning", detail=detail)


def failed(check: str, detail: object) -> Finding:
    return Finding(check=check, status="failed", detail=str(detail))
