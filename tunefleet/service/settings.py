"""The `TUNEFLEET_*` environment variables."""

import os
import re
import socket
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tunefleet.errors import BadInput
from tunefleet.service import environment

PREFIX = "TUNEFLEET_"
FLOWER_PORT = 5555

_ENDPOINT = r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:(?P<port>\d{1,5}))?(/[\w./-]*)?"


def _default_lock_dir() -> Path:
    # Not under TMPDIR or HOME: all of a user's clusters on a host must find the same folder.
    return Path("/dev/shm") / f"tunefleet-{os.getuid() if os.name == 'posix' else 0}"


def _is_bucket(url: str) -> bool:
    """Strictly, since obstore panics on an address that it cannot send."""
    location, _, query = url.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    endpoint = re.fullmatch(_ENDPOINT, options.pop("endpoint", "https://aws"), re.ASCII)
    return bool(
        re.fullmatch(r"s3://[\w.-]+(/(?!\.\.?(/|$))[\w.=+-]+)*/?", location, re.ASCII)
        and endpoint
        and int(endpoint["port"] or 0) < 65536
        and re.fullmatch(r"[\w-]+", options.pop("region", "any"), re.ASCII)
        and not options
    )


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, str_strip_whitespace=True, validate_default=True
    )

    home: Path = Path("~/.tunefleet")
    server: str | None = None
    token: SecretStr | None = None
    admin_token: SecretStr | None = None
    database_url: str | None = Field(None, repr=False)
    broker_url: str | None = Field(None, repr=False)
    blob_url: str | None = None
    blob_access_key: SecretStr | None = None
    blob_secret_key: SecretStr | None = None
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    flower_port: int | None = Field(None, ge=0, le=65535)
    flower_url: str | None = Field(None, pattern=r"^(https?://\S+|:\d+)$")
    secrets_dir: Path | None = None
    machine: str = Field(default_factory=socket.gethostname)
    cores: str | None = None
    build_children: int | None = Field(None, ge=1)
    search_children: int | None = Field(None, ge=1)
    cuda_compiler: Literal["auto", "nvrtc", "nvcc", "none"] = "auto"
    build_memory_mb: int = Field(4096, ge=1)
    run_memory_mb: int = Field(4096, ge=1)
    max_jobs: int = Field(1000, ge=1)
    lease_s: float = Field(15, gt=0)
    lock_dir: Path = Field(default_factory=_default_lock_dir)
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    log_format: Literal["json", "text"] | None = None
    heartbeat_file: Path | None = None

    @field_validator("home", "lock_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("blob_url")
    @classmethod
    def _names_a_store(cls, url: str | None) -> str | None:
        """It is stored with each object, and shown in errors, so it may hold no secret."""
        if url is None:
            return None
        if url.startswith("file://") or not re.match(r"\w+:", url):
            return f"file://{Path(url.removeprefix('file://')).expanduser().absolute()}"
        if "@" in url:
            raise BadInput(
                f"{PREFIX}BLOB_URL takes no password; "
                f"set {PREFIX}BLOB_ACCESS_KEY and {PREFIX}BLOB_SECRET_KEY"
            )
        if not _is_bucket(url):
            raise BadInput(
                f"{PREFIX}BLOB_URL is neither a folder nor like "
                "s3://BUCKET/PREFIX?endpoint=http://HOST:8333&region=us-east-1; correct it"
            )
        return url

    @field_validator("blob_access_key", "blob_secret_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if key and not re.fullmatch(r"[ -~]+", key.get_secret_value()):
            name = f"{PREFIX}{info.field_name}".upper()
            raise BadInput(f"{name} has characters that no key has; copy it again")
        return key

    @field_validator("log_level", mode="before")
    @classmethod
    def _upper_case(cls, level: str) -> str:
        return level.strip().upper()

    @field_validator("log_format", "cuda_compiler", mode="before")
    @classmethod
    def _lower_case(cls, name: str | None) -> str | None:
        return name and name.strip().lower()

    @property
    def database_file(self) -> Path:
        """Where there is no URL."""
        return self.home / "tunefleet.db"

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.database_file}"

    @property
    def broker(self) -> str:
        return self.broker_url or f"file://{self.home / 'broker'}"

    @property
    def blob_store(self) -> dict[str, str]:
        """Those of the store's settings that are set, by their fields' names."""
        return {name: _as_text(v) for name, v in self if name.startswith("blob_") and v is not None}

    def as_environment(self) -> dict[str, str]:
        """This process's environment, with these settings and nothing that would override them."""
        values = {PREFIX + name.upper(): _as_text(v) for name, v in self if v is not None}
        return environment.without_foreign() | values


def _as_text(value: object) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


def load_settings(**flags: Any) -> Settings:
    """Flags that were given override the environment, which overrides the secrets folder."""
    given = {name: value for name, value in flags.items() if value is not None}
    folder = os.environ.get(f"{PREFIX}SECRETS_DIR", "").strip() or None
    if folder is not None and not (Path(folder).is_dir() and os.access(folder, os.R_OK)):
        raise BadInput(f"{PREFIX}SECRETS_DIR: '{folder}' is not a folder that can be read")
    try:
        return Settings(_secrets_dir=folder, **given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        source = f"--{name.replace('_', '-')}" if name in given else PREFIX + name.upper()
        raise BadInput(f"{source}: {problem['msg']}, not {problem['input']!r}") from None
