"""Serves the dashboard's files. They hold no data, so they need no token."""

from typing import Annotated

from fastapi import APIRouter, Header, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from tunefleet.errors import NotFound
from tunefleet_scheduler.dashboard import assets

_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# The chart library writes style attributes. No inline script can run, and nothing is fetched.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
_VIEWER = "swagger-ui-bundle.js", "swagger-ui.css"
_FILES = {
    path.relative_to(assets.STATIC).as_posix(): path
    for path in assets.STATIC.rglob("*")
    if path.suffix in _TYPES
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    headers = _HEADERS | {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
    return FileResponse(assets.STATIC / "index.html", headers=headers)


@router.get("/docs")
async def api_description() -> Response:
    script, style = (f"static/{name}" for name in _VIEWER)
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="tunefleet's API",
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url="static/icon.svg",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/static/plotly.min.js")
def chart_library(accept_encoding: Annotated[str, Header()] = "") -> Response:
    headers = _HEADERS | {"Cache-Control": "max-age=86400", "Vary": "Accept-Encoding"}
    if "gzip" not in accept_encoding:
        return FileResponse(assets.chart_library(), headers=headers, media_type=_TYPES[".js"])
    headers["Content-Encoding"] = "gzip"
    return Response(assets.compressed_chart_library(), headers=headers, media_type=_TYPES[".js"])


@router.get("/static/{name:path}")
async def file(name: str) -> Response:
    if (path := assets.api_viewer(name) if name in _VIEWER else _FILES.get(name)) is None:
        raise NotFound("the dashboard has no such file; reload the page")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])
