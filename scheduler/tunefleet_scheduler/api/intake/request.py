"""A job as it arrived, with what the API knows about its sender."""

from dataclasses import dataclass

from tunefleet.protocol.spec import JobSpec


@dataclass(frozen=True)
class JobRequest:
    spec: JobSpec
    token_name: str
    idempotency_key: str | None = None
