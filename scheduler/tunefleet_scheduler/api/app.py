"""Assembles the API, and renders every error as RFC 9457 problem details."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from http import HTTPStatus
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

import tunefleet
from tunefleet.errors import BadInput, Cause, NoRoom, TunefleetError, Unreachable
from tunefleet.protocol.access import TokenSpec
from tunefleet.protocol.spec import ImportSpec, JobSpec, LoadSpec, ResumeSpec, UploadSpec
from tunefleet.protocol.validation import describe_problem
from tunefleet.protocol.views import FieldProblem, Problem
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_scheduler.api import callers
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.routes import (
    cluster_routes,
    dump_routes,
    insight_routes,
    job_routes,
    kernel_routes,
    metrics,
    record_routes,
    round_routes,
    token_routes,
    upkeep_routes,
    upload_routes,
)
from tunefleet_scheduler.dashboard import routes as dashboard

_PROBLEM_TYPE = "application/problem+json"
_PROBLEM = {
    "description": "Its detail names the cause and the remedy.",
    "content": {_PROBLEM_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "30"}}

log = logging.getLogger(__name__)


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the schemas that no route's signature names."""
        description = super().openapi()
        for model in (JobSpec, ImportSpec, LoadSpec, ResumeSpec, UploadSpec, TokenSpec, Problem):
            schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
            description["components"]["schemas"] |= schema.pop("$defs", {})
            description["components"]["schemas"][model.__name__] = schema
        return description


def create_app(
    settings: Settings,
    database: Database,
    nursery: str,
    admin_token: str,
    jobs_since: datetime | None = None,
) -> FastAPI:
    app = _Api(
        title="tunefleet",
        version=tunefleet.__version__,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": _PROBLEM, "5XX": _PROBLEM},
    )
    app.state.services = Services(settings, database, nursery, admin_token, jobs_since)
    app.include_router(cluster_routes.health)
    app.include_router(dashboard.router)
    # Every scope may read. A route that changes anything asks for more itself.
    any_token = [Depends(callers.identify)]
    app.include_router(metrics.router, dependencies=any_token)
    for routes in (
        job_routes,
        insight_routes,
        kernel_routes,
        record_routes,
        dump_routes,
        round_routes,
        cluster_routes,
        upload_routes,
        upkeep_routes,
        token_routes,
    ):
        app.include_router(routes.router, prefix="/v1", dependencies=any_token)
    for kind in (TunefleetError, HTTPException, RequestValidationError, OSError, Exception):
        app.add_exception_handler(kind, _as_problem)
    return app


async def _as_problem(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, Unreachable):
        log.warning("%s", error)
        return problem_response(503, error.public)
    if isinstance(error, OSError):
        log.warning("%s %s: %s", request.method, request.url.path, error)
        cause = error.strerror or type(error).__name__
        return problem_response(
            503, f"the server ran into a fault of its host ({cause}); see the API's log"
        )
    if isinstance(error, NoRoom):
        log.warning("%s", error)
    if isinstance(error, BadInput):
        return problem_response(error.http_status, str(error), causes=error.causes)
    if isinstance(error, TunefleetError):
        return problem_response(error.http_status, str(error), _HEADERS.get(error.http_status))
    if isinstance(error, HTTPException):
        detail = f"{request.method} {request.url.path}: {error.detail}; /docs lists the routes"
        return problem_response(error.status_code, detail, error.headers)
    if isinstance(error, RequestValidationError):
        return problem_response(422, "; ".join(map(describe_problem, error.errors())))
    return problem_response(500, "the server failed on this request; its log has the cause")


def problem_response(
    status: int, detail: str, headers: Mapping[str, str] | None = None, causes: Sequence[Cause] = ()
) -> JSONResponse:
    errors = [FieldProblem(field=_as_text(x.field), cause=_as_text(x.cause)) for x in causes]
    title = HTTPStatus(status).phrase
    problem = Problem(title=title, status=status, detail=_as_text(detail), errors=errors)
    body = problem.model_dump(exclude=set() if errors else {"errors"})
    return JSONResponse(body, status, headers, media_type=_PROBLEM_TYPE)


def _as_text(text: str) -> str:
    """A user's may have half of a surrogate pair."""
    return text.encode(errors="replace").decode()
