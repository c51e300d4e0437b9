"""Settings from the environment, `.env` or keywords, in layers so that a command asks only for what it needs."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from pydantic import BaseModel, BeforeValidator, Field, HttpUrl, SecretStr, ValidationError, field_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from pydantic_settings import SettingsError as UndecodableError
from yarl import URL

from .topology import Service

_ESCAPE_HINT = "percent-encode any @ / ? # or % in the password"
_AnyCase = BeforeValidator(str.lower)


def _split(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


CommaSeparated = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


class SettingsError(ValueError):
    """Stops start-up in one line. It names the option or the variables at fault, and never quotes a variable."""


class _Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_file=".env", env_file_encoding="utf-8-sig", env_ignore_empty=True, extra="ignore"
    )

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: object) -> object:
        return value.strip() if isinstance(value, str) else value

    def check_together(self, prefix: str) -> None:
        """Raises SettingsError when settings that are each valid contradict one another."""

    @classmethod
    def load(cls, service: Service) -> Self:
        try:
            settings = cls(_env_prefix=service.env_prefix)  # type: ignore[call-arg]
        except ValidationError as invalid:
            faults = (cls._fault(error, service.env_prefix) for error in invalid.errors())
            raise SettingsError("; ".join(faults)) from None
        except UndecodableError as error:
            name = str(error).partition('"')[2].partition('"')[0]
            raise SettingsError(f"{service.env_prefix}{name.upper()}: must be JSON") from None
        except UnicodeDecodeError:
            raise SettingsError(".env is not UTF-8 text; save it as UTF-8") from None
        settings.check_together(service.env_prefix)
        return settings

    @classmethod
    def of(cls, **values: object) -> Self:
        """From these values alone, whatever the environment holds."""
        settings = cls.__new__(cls)
        try:
            BaseModel.__init__(settings, **values)
        except ValidationError as invalid:
            raise SettingsError("; ".join(map(cls._fault, invalid.errors()))) from None
        return settings

    @classmethod
    def _fault(cls, error: ErrorDetails, env_prefix: str | None = None) -> str:
        cause = "not set" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
        # A check of the whole model names no field, and an alias is read without the prefix.
        name = str(error["loc"][0]) if error["loc"] else "*"
        if env_prefix:
            name = (env_prefix if name in (*cls.model_fields, "*") else "") + name.upper()
        return f"{name}: {' '.join(cause.split())}"


class DatabaseSettings(_Settings):
    database_url: SecretStr

    @field_validator("database_url", mode="before")
    @classmethod
    def _as_libpq_reads_it(cls, url: object) -> object:
        """An application passes what its own engine has, which may name a driver and options of asyncpg."""
        # The text of SQLAlchemy's URL object has stars for a password.
        if hasattr(url, "render_as_string"):
            url = url.render_as_string(hide_password=False)
        text = (url.get_secret_value() if isinstance(url, SecretStr) else str(url)).strip()
        if text.startswith("postgresql+asyncpg:"):
            text = re.sub(r"(?<=[?&])prepared_statement_cache_size=\d+&?", "", text)
            text = re.sub(r"(?<=[?&])ssl=", "sslmode=", text)
        return re.sub(r"^postgresql\+\w+:", "postgresql:", text)

    @field_validator("database_url")
    @classmethod
    def _check_database_url(cls, secret: SecretStr) -> SecretStr:
        url = secret.get_secret_value()
        if not url.startswith(("postgresql://", "postgres://")):
            raise ValueError("must start with postgresql:// or postgres://")
        try:
            parts = conninfo_to_dict(url)
        except (ProgrammingError, UnicodeError) as error:
            # With an @ after the ?, what looks like an option may be part of the password.
            option = re.search(r'query parameter: "([\w.-]+)"', str(error))
            if option and not re.search(r"\?.*@", url):
                raise ValueError(f"has the option `{option[1]}`, which libpq cannot read; remove it") from None
            raise ValueError(f"is malformed or has an unknown option; {_ESCAPE_HINT}") from None
        # Part of an unescaped password lands in these, which connection errors would then quote.
        host, port, name = (str(parts.get(key, "")) for key in ("host", "port", "dbname"))
        if "@" in host + name or not re.fullmatch(r"[\d,]*", port):
            raise ValueError(f"has no valid host and port; {_ESCAPE_HINT}")
        if not re.fullmatch(r"\d{1,9}", str(parts.get("connect_timeout", 0))):
            raise ValueError("its connect_timeout must be a whole number of seconds")
        return secret


class RelaySettings(DatabaseSettings):
    database_pool_size: int = Field(default=10, ge=1, le=1000)
    # Only a `Runtime` can be given None. In the environment it is required.
    broker_url: SecretStr | None
    relay_mode: Annotated[Literal["poll", "cdc", "off"], _AnyCase] = "poll"
    relay_lease_seconds: float = Field(default=30, ge=2, le=3600)
    retention_seconds: float = Field(default=7 * 24 * 3600, ge=0, le=10**10)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"

    @field_validator("broker_url", mode="before")
    @classmethod
    def _check_broker_url(cls, url: object) -> SecretStr | None:
        secret = url if url is None or isinstance(url, SecretStr) else SecretStr(str(url).strip())
        _broker_urls(secret)
        return secret

    @property
    def broker_urls(self) -> list[URL]:
        return _broker_urls(self.broker_url)

    def keywords(self) -> dict[str, Any]:
        """Those of these settings that `Runtime` takes."""
        return {name: value for name, value in self if name in _RUNTIME_KEYWORDS}


def _broker_urls(secret: SecretStr | None) -> list[URL]:
    if secret is None:
        return []
    try:
        urls = [URL(text) for text in re.split(r"\s*,\s*(?=\w+://)", secret.get_secret_value().rstrip(","))]
    except ValueError:
        raise ValueError(f"has no valid host and port; {_ESCAPE_HINT}") from None
    for url in urls:
        if url.scheme not in ("amqp", "amqps"):
            raise ValueError("must start with amqp:// or amqps://")
        if not url.host or "," in url.host or "@" in url.raw_path_qs + url.raw_fragment:
            raise ValueError(f"has no valid host and port; {_ESCAPE_HINT}")
    return urls


class TokenSettings(_Settings):
    jwt_secret: SecretStr | None = None
    jwks_url: HttpUrl | None = None
    jwt_audience: str = "orderflow"
    jwt_audience_claim: str = "aud"
    jwt_issuer: str | None = None
    jwt_subject_claims: CommaSeparated = Field(default=("sub",), min_length=1)
    jwt_scope_claims: CommaSeparated = Field(default=("scope",), min_length=1)
    jwt_scope_prefix: str = ""

    @field_validator("jwt_secret")
    @classmethod
    def _check_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None and len(secret.get_secret_value().encode()) < 32:
            raise ValueError("must be 32 bytes or more")
        return secret

    @field_validator("jwks_url")
    @classmethod
    def _check_jwks_url(cls, url: HttpUrl | None) -> HttpUrl | None:
        if url and (url.username or url.password):
            raise ValueError("must not hold a user or password: a key set is public")
        return url

    def check_together(self, prefix: str) -> None:
        if (self.jwt_secret is None) == (self.jwks_url is None):
            raise SettingsError(f"set exactly one of {prefix}JWT_SECRET and {prefix}JWKS_URL")
        if self.jwks_url and not self.jwt_issuer:
            raise SettingsError(f"{prefix}JWT_ISSUER: required with {prefix}JWKS_URL")
        if self.jwks_url and "jwt_scope_claims" not in self.model_fields_set:
            raise SettingsError(
                f"{prefix}JWT_SCOPE_CLAIMS: required with {prefix}JWKS_URL, as many providers give any user any"
                " `scope`; name the claim that holds roles or groups (docs/deploying.md has it for each provider)"
            )


class OptionalTokenSettings(TokenSettings):
    """For the relay alone, which needs a token only from a scrape that comes through a proxy."""

    def check_together(self, prefix: str) -> None:
        if self.jwt_secret or self.jwks_url:
            super().check_together(prefix)


class RuntimeSettings(RelaySettings):
    consumer_enabled: bool = True
    worker_enabled: bool = True
    # With the other pools that makes 31 connections, so three replicas fit a server that allows 100.
    work_pool_size: int = Field(default=13, ge=1, le=1000)
    handler_seconds: float = Field(default=8, gt=0, le=3600)
    # About half an hour, which is time enough to roll a bad release back.
    handler_attempts: int = Field(default=35, ge=1, le=100)
    console_peers: CommaSeparated = ()

    @field_validator("console_peers")
    @classmethod
    def _check_peers(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_base_url, texts))

    @classmethod
    def of_keywords(cls, **keywords: object) -> Self:
        if unknown := keywords.keys() - _RUNTIME_KEYWORDS:
            raise TypeError(f"Runtime has no setting `{min(unknown)}`. It has: {', '.join(sorted(_RUNTIME_KEYWORDS))}")
        return cls.of(**keywords)


# Logging belongs to whoever owns the process.
_RUNTIME_KEYWORDS = RuntimeSettings.model_fields.keys() - {"log_level"}


class Settings(RuntimeSettings, TokenSettings):
    cors_origins: CommaSeparated = ()

    @field_validator("cors_origins")
    @classmethod
    def _check_origins(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        urls = tuple(map(_base_url, texts))
        if any(url.count("/") > 2 for url in urls):
            raise ValueError("an origin has no path: write it like https://shop.example")
        return urls


def _base_url(text: str) -> str:
    """As a browser writes it, with no slash at its end, and with nothing that a header would have to escape."""
    with suppress(ValidationError):
        url = str(HttpUrl(text)).rstrip("/")
        if "://" in text and re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", url):
            return url
    raise ValueError("each must be an exact address like https://shop.example, with no *, user or query")
