"""Assembles the API, and renders every error as RFC 9457 problem details."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

import tunefleet
from tunefleet.errors import TunefleetError, Unreachable
from tunefleet.settings import Settings
from tunefleet.spec import JobSpec, describe_problem
from tunefleet_db.engine import Database
from tunefleet_scheduler.api import cluster_routes, job_routes, metrics, upkeep_routes
from tunefleet_scheduler.api.context import Services, require_token

log = logging.getLogger(__name__)


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The job's schema is added by hand, because its route reads the body itself."""
        description = super().openapi()
        job = JobSpec.model_json_schema(ref_template="#/components/schemas/{model}")
        description["components"]["schemas"] |= {**job.pop("$defs"), "JobSpec": job}
        return description


def create_app(settings: Settings, database: Database, nursery: str, admin_token: str) -> FastAPI:
    app = _Api(title="tunefleet", version=tunefleet.__version__, redoc_url=None)
    app.state.services = Services(settings, database, nursery, admin_token)
    app.include_router(cluster_routes.health)
    app.include_router(metrics.router, dependencies=[Depends(require_token)])
    for router in (job_routes.router, cluster_routes.router, upkeep_routes.router):
        app.include_router(router, prefix="/v1", dependencies=[Depends(require_token)])
    for kind in (TunefleetError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _as_problem)
    return app


async def _as_problem(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, Unreachable):
        # The cause names hosts, and health checks answer without a token.
        log.warning("%s", error)
        return _problem(503, "a service behind the API does not answer; see the API's log")
    if isinstance(error, TunefleetError):
        challenge = {"WWW-Authenticate": "Bearer"} if error.http_status == 401 else None
        return _problem(error.http_status, str(error), challenge)
    if isinstance(error, HTTPException):
        detail = f"{request.method} {request.url.path}: {error.detail}; /docs lists the routes"
        return _problem(error.status_code, detail, error.headers)
    if isinstance(error, RequestValidationError):
        return _problem(422, "; ".join(map(describe_problem, error.errors())))
    return _problem(500, "the server failed on this request; its log has the cause")


def _problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail.encode(errors="replace").decode(),
    }
    return JSONResponse(body, status, headers, media_type="application/problem+json")
