"""A connection to the HTTP API."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from tunefleet import errors
from tunefleet.client.uploading import Dropped, Uploader
from tunefleet.core.catalog import Operator
from tunefleet.core.profiles import Profile
from tunefleet.formats import exports
from tunefleet.formats.job_files import Submission
from tunefleet.formats.uploads import Outgoing
from tunefleet.protocol.access import TokenSpec
from tunefleet.protocol.spec import ImportSpec, JobSpec, LoadSpec, ResumeSpec
from tunefleet.protocol.views import (
    DeviceView,
    JobView,
    Loaded,
    NewToken,
    Pruned,
    RecordView,
    TokenView,
    Upload,
    UploadState,
    Withdrawal,
    WorkloadView,
)

_Model = TypeVar("_Model", bound=BaseModel)

_ERRORS: dict[int, type[errors.TunefleetError]] = {
    401: errors.TokenRefused,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    429: errors.TooMany,
    502: errors.Unreachable,
    503: errors.Unreachable,
    504: errors.Unreachable,
}
_TIMEOUT = httpx.Timeout(600, connect=5)
_LOAD_TIMEOUT = httpx.Timeout(600, connect=5, read=None)
_POLL_TIMEOUT_S = 30


class Connection:
    """Raises the `TunefleetError` that matches the server's answer."""

    def __init__(self, url: str, token: str | None, use_proxy: bool = True) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        if token and not (token.isascii() and token.isprintable()):
            raise errors.TokenRefused("the token has characters that no token has; copy it again")
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=_TIMEOUT,
                trust_env=use_proxy,
                # Loading certificates takes longer than most commands, and http needs none.
                verify=not self.url.startswith("http://"),
            )
        except httpx.InvalidURL as error:
            raise errors.BadInput(
                f"'{url}' is not a server's address ({error}); give one like http://HOST:8000"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def is_ready(self, timeout_s: float) -> bool:
        try:
            self.require_ready(timeout_s)
        except errors.Unreachable:
            return False
        return True

    def require_ready(self, timeout_s: float = _POLL_TIMEOUT_S) -> None:
        self._request("GET", "/readyz", timeout=timeout_s)

    def upload(self, content: bytes | Iterable[bytes]) -> Upload:
        return self._get(Upload, "POST", "/v1/uploads", content=content)

    def offer_upload(self, upload_id: str, pieces: Sequence[str] = ()) -> UploadState:
        """Raises `NotFound` if the server is too old for this."""
        return self._get(UploadState, "PUT", f"/v1/uploads/{upload_id}", json={"pieces": pieces})

    def upload_piece(self, upload_id: str, key: str, content: bytes) -> None:
        self._request("PUT", f"/v1/uploads/{upload_id}/pieces/{key}", content=content)

    def submit(self, spec: JobSpec) -> JobView:
        body = spec.model_dump(mode="json", exclude_defaults=True)
        key = {"Idempotency-Key": uuid.uuid4().hex}
        return self._get(JobView, "POST", "/v1/jobs", json=body, headers=key)

    def send(
        self, submission: Submission[JobSpec] | Submission[ImportSpec], progress: bool = True
    ) -> JobView:
        workloads = submission.spec.workloads if isinstance(submission.spec, JobSpec) else []
        needs_new_server = any(w.external_data or len(w.input_ids) > 1 for w in workloads)
        Uploader(self, progress).send(submission.uploads, needs_new_server)
        if isinstance(submission.spec, JobSpec):
            return self.submit(submission.spec)
        body = submission.spec.model_dump(mode="json", exclude_defaults=True)
        return self._get(JobView, "POST", "/v1/imports", json=body)

    def job(self, job_id: str) -> JobView:
        return self._get(JobView, "GET", _job_path(job_id), timeout=_POLL_TIMEOUT_S)

    def round(self, job_id: str, capability: int | None) -> bytes:
        """A `Round` in JSON."""
        query = {} if capability is None else {"capability": capability}
        return self._request("GET", f"{_job_path(job_id)}/round", params=query).content

    def import_round(self, results: bytes) -> JobView:
        return self._get(JobView, "POST", "/v1/rounds", content=results)

    def profile(self, job_id: str) -> Profile:
        return self._get(Profile, "GET", f"{_job_path(job_id)}/profile")

    def cancel(self, job_id: str) -> JobView:
        return self._get(JobView, "POST", f"{_job_path(job_id)}/cancel", timeout=_POLL_TIMEOUT_S)

    def delete(self, job_id: str) -> None:
        self._request("DELETE", _job_path(job_id))

    def prune(self, days: float, jobs: bool, dry_run: bool) -> Pruned:
        query = {"days": days, "jobs": jobs, "dry_run": dry_run}
        return self._get(Pruned, "POST", "/v1/prune", params=query)

    def withdraw(self, device_id: int) -> Withdrawal:
        return self._get(Withdrawal, "POST", f"/v1/devices/{device_id}/withdraw")

    def export(self, job_id: str) -> bytes:
        """A zip of the output files."""
        return self._request("GET", f"{_job_path(job_id)}/export").content

    def export_to(
        self, job_id: str, folder: Path, remedy: str, only: Sequence[str] = ()
    ) -> list[str]:
        """Unpacks it as it arrives, and returns the names. An old server ignores `only`."""
        path = f"{_job_path(job_id)}/export"
        with self._streamed("GET", path, params={"only": list(only)}) as response:
            return exports.write_export(response.iter_bytes(), folder, remedy)

    def dump_to(self, file: IO[bytes], search: str) -> int:
        """Returns the number of tasks that it leaves out."""
        with self._streamed("GET", "/v1/dump", params={"search": search}) as response:
            file.writelines(response.iter_bytes())
            return int(response.headers["Tunefleet-Left-Out"])

    def load(self, dump: Outgoing, spec: LoadSpec) -> Loaded:
        Uploader(self, progress=True).send([dump])
        return self._get(Loaded, "POST", "/v1/loads", json=spec.model_dump(), timeout=_LOAD_TIMEOUT)

    def resume(self, job_id: str, more: ResumeSpec) -> JobView:
        path, key = f"{_job_path(job_id)}/resume", {"Idempotency-Key": uuid.uuid4().hex}
        return self._get(JobView, "POST", path, json=more.model_dump(), headers=key)

    def jobs(self, **filters: str | None) -> Iterator[JobView]:
        given = {name: value for name, value in filters.items() if value is not None}
        return self._list(JobView, "/v1/jobs", 20, given)

    def records(self, **filters: object) -> Iterator[RecordView]:
        return self._list(RecordView, "/v1/records", 50, filters)

    def workload(self, workload_id: str) -> WorkloadView:
        return self._get(WorkloadView, "GET", f"/v1/workloads/{int(workload_id)}")

    def devices(self) -> Iterator[DeviceView]:
        return self._list(DeviceView, "/v1/devices")

    def operators(self) -> Iterator[Operator]:
        return self._list(Operator, "/v1/operators")

    def tokens(self) -> Iterator[TokenView]:
        return self._list(TokenView, "/v1/tokens")

    def create_token(self, spec: TokenSpec) -> NewToken:
        return self._get(NewToken, "POST", "/v1/tokens", json=spec.model_dump())

    def revoke_token(self, name: str) -> None:
        self._request("DELETE", _path("token", name, "token list"))

    def _list(
        self,
        model: type[_Model],
        path: str,
        page_size: int = 500,
        filters: Mapping[str, object] = {},
    ) -> Iterator[_Model]:
        query = {"limit": page_size, **filters}
        while True:
            page = self._get(_AnyPage, "GET", path, params=query)
            yield from (model.model_validate(item) for item in page.items)
            if page.next is None:
                return
            query["cursor"] = page.next

    def _get(self, model: type[_Model], method: str, path: str, **options: Any) -> _Model:
        content = self._request(method, path, **options).content
        try:
            return model.model_validate_json(content)
        except ValueError:
            raise self._not_tunefleet("its answer cannot be read") from None

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._streamed(method, path, **options) as response:
            response.read()
        return response

    @contextmanager
    def _streamed(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError) as error:
            raise Dropped(
                f"the connection to the server at {self.url} was cut off "
                f"({error or type(error).__name__}); see that it is running, and try again"
            ) from None
        except httpx.HTTPError as error:
            raise errors.Unreachable(
                f"the server at {self.url} does not answer ({error or type(error).__name__}); "
                "start it with `tunefleet up`, or correct --server or TUNEFLEET_SERVER"
            ) from None

    def _refusal(self, response: httpx.Response) -> errors.TunefleetError:
        if not response.headers.get("content-type", "").startswith("application/problem+json"):
            return self._not_tunefleet(f"HTTP {response.status_code}")
        otherwise = errors.BadInput if response.is_client_error else errors.TunefleetError
        return _ERRORS.get(response.status_code, otherwise)(response.json()["detail"])

    def _not_tunefleet(self, cause: str) -> errors.Unreachable:
        return errors.Unreachable(
            f"{self.url} does not answer like a tunefleet server ({cause}); "
            "check --server or TUNEFLEET_SERVER"
        )


class _AnyPage(BaseModel):
    items: list[Any]
    next: str | None


def _job_path(job_id: str) -> str:
    return _path("job", job_id, "jobs")


def _path(kind: str, name: str, listing: str) -> str:
    if not name.strip(". "):
        raise errors.NotFound(f"there is no {kind} {name!r}; `tunefleet {listing}` lists them")
    return f"/v1/{kind}s/{quote(name.strip(), safe='')}"
