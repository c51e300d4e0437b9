"""Bearer tokens, checked against a shared secret or an identity provider's key set."""

import asyncio
import time
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import jwt
from pydantic import TypeAdapter, ValidationError

from .. import PROJECT
from ..refusals import Unauthenticated, Unavailable
from ..settings import TokenSettings
from ..telemetry.errors import describe
from ..telemetry.logs import log
from ..values import Name

KEY_SET_FRESH_SECONDS = 300
# Tokens with made-up key ids must not turn into a flood of requests to the provider.
KEY_SET_MIN_PAUSE_SECONDS = 2
KEY_SET_FETCH_SECONDS = 3
# A provider's clock may be ahead of ours. An expiry gets no such allowance.
NOT_BEFORE_LEEWAY_SECONDS = 30
REMEMBERED_TOKENS = 1024
HOW_TO_GET_A_TOKEN = (
    "Get one from your identity provider or, with a JWT_SECRET, from `orderflow token`. `orderflow up` prints some."
)
_EXPIRED = "The token has expired. Get a new one."

_subject = TypeAdapter[str](Name)


@dataclass(frozen=True)
class Caller:
    subject: str
    scopes: frozenset[str]


def issue_token(settings: TokenSettings, subject: str, scope: str, seconds: int) -> str:
    if settings.jwt_secret is None:
        raise ValueError("only a JWT_SECRET can sign; with a JWKS_URL, tokens come from the identity provider")
    claims = {
        settings.jwt_subject_claims[0]: subject,
        settings.jwt_scope_claims[0]: " ".join(settings.jwt_scope_prefix + each for each in scope.split()),
        settings.jwt_audience_claim: settings.jwt_audience,
        "exp": int(time.time()) + seconds,
    }
    if settings.jwt_issuer:
        claims["iss"] = settings.jwt_issuer
    return jwt.encode(claims, settings.jwt_secret.get_secret_value(), "HS256")


def _strings(claims: Any, name: str, *, split: bool) -> list[str]:
    """A claim that is a string or an array. A dot leads into an object, unless a claim has that very name."""
    value = claims.get(name)
    if value is None:
        steps = (key for key, inner in claims.items() if isinstance(inner, dict) and name.startswith(f"{key}."))
        return [each for key in steps for each in _strings(claims[key], name[len(key) + 1 :], split=split)]
    if isinstance(value, str):
        return value.split() if split else [value]
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise Unauthenticated(f"The token's `{name}` must be a string or an array of strings.")
    return value


def _fault_of(error: Exception) -> str:
    """In words for the person who has pasted the token."""
    match error:
        case jwt.ExpiredSignatureError():
            return _EXPIRED
        case jwt.ImmatureSignatureError():
            return "The token is not valid yet: its `nbf` is in the future."
        case jwt.InvalidIssuerError():
            return "The token's `iss` is not this service's JWT_ISSUER."
        case jwt.MissingRequiredClaimError():
            return f"The token has no `{error.claim}`."
        case jwt.InvalidAlgorithmError():
            return "The token is signed with another algorithm than this service's key has."
        case jwt.InvalidSignatureError():
            return "The token's signature is wrong. It was cut short or changed, or is signed with another key."
    return "The token cannot be read. It may have been cut short or changed: copy all of it again."


class _KeySet:
    """The provider's keys. Those that are known keep working while it cannot be reached."""

    def __init__(self, url: str) -> None:
        # Firewalls in front of some providers turn away urllib's own User-Agent.
        headers = {"User-Agent": f"{PROJECT}/{version(PROJECT)}"}
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, headers=headers, timeout=KEY_SET_FETCH_SECONDS)
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._reachable = False
        self._fetched_at = -float("inf")
        self._fetching = asyncio.Lock()

    async def key(self, key_id: str | None) -> jwt.PyJWK:
        stale = time.monotonic() - self._fetched_at > KEY_SET_FRESH_SECONDS
        if key_id not in self._keys or (stale and not self._fetching.locked()):
            await self._refresh()
        if key_id in self._keys:
            return self._keys[key_id]
        if not self._reachable:
            raise Unavailable("key-set-unavailable", "The identity provider's keys cannot be fetched.")
        raise Unauthenticated("The token is signed with an unknown key.")

    async def _refresh(self) -> None:
        async with self._fetching:
            if time.monotonic() - self._fetched_at < KEY_SET_MIN_PAUSE_SECONDS:
                return
            try:
                async with asyncio.timeout(KEY_SET_FETCH_SECONDS):
                    keys = await asyncio.to_thread(self._client.get_signing_keys)
                # A symmetric key in a public set would let anyone sign.
                self._keys = {key.key_id: key for key in keys if key.key_type != "oct"}
                self._reachable = True
            except Exception as error:
                log.warning("the key set cannot be fetched", error=describe(error))
                self._reachable = False
            self._fetched_at = time.monotonic()


class Authenticator:
    """Turns an Authorization header into a caller, or raises a refusal that names the cause."""

    def __init__(self, settings: TokenSettings) -> None:
        self._settings = settings
        self._key_set = _KeySet(str(settings.jwks_url)) if settings.jwks_url else None
        # A client sends the same token many times. Its signature is checked once for each key.
        self._verify_once = lru_cache(REMEMBERED_TOKENS)(self._verify)

    async def caller(self, authorization: str) -> Caller:
        if not (self._settings.jwt_secret or self._key_set):
            raise Unauthenticated("This process has no JWT_SECRET or JWKS_URL, so it can accept no token.")
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(f"Send a token in the header `Authorization: Bearer <token>`. {HOW_TO_GET_A_TOKEN}")
        token = token.strip()
        if token[:7].lower() == "bearer ":
            raise Unauthenticated(
                f"The header has `Bearer` twice. In /docs, paste only the token. {HOW_TO_GET_A_TOKEN}"
            )
        if token.count(".") != 2 or not token[0].isalnum():
            detail = "The token is not a JWT, which is three parts joined by dots, with no quotes around them."
            detail += " It may have been cut short."
            raise Unauthenticated(f"{detail} {HOW_TO_GET_A_TOKEN}")
        try:
            caller, expires_at = self._verify_once(token, *await self._key_for(token))
        except (jwt.PyJWTError, RecursionError, OverflowError, TypeError) as error:
            raise Unauthenticated(_fault_of(error)) from None
        if expires_at <= time.time():
            raise Unauthenticated(_EXPIRED)
        return caller

    def _verify(self, token: str, key: jwt.PyJWK | str, algorithm: str) -> tuple[Caller, int]:
        settings = self._settings
        claims = jwt.decode(
            token,
            key,
            algorithms=[algorithm],
            issuer=settings.jwt_issuer,
            # The leeway is for `nbf` alone: `caller` checks the expiry, at every use and with none.
            leeway=NOT_BEFORE_LEEWAY_SECONDS,
            options={"require": ["exp"], "verify_iat": False, "verify_aud": False},
        )
        if settings.jwt_audience not in _strings(claims, settings.jwt_audience_claim, split=False):
            raise Unauthenticated(f"The token's `{settings.jwt_audience_claim}` does not name this service's audience.")
        prefix = settings.jwt_scope_prefix
        granted = (each for name in settings.jwt_scope_claims for each in _strings(claims, name, split=True))
        scopes = frozenset(each.removeprefix(prefix) for each in granted if each.startswith(prefix))
        return Caller(self._subject_of(claims), scopes), int(claims["exp"])

    def _subject_of(self, claims: dict[str, Any]) -> str:
        names = self._settings.jwt_subject_claims
        name = next((each for each in names if each in claims), None)
        if name is None:
            raise Unauthenticated(f"The token has no `{'` or `'.join(names)}` to name its caller (JWT_SUBJECT_CLAIMS).")
        try:
            return _subject.validate_python(claims[name])
        except ValidationError:
            raise Unauthenticated(f"The token's `{name}` must be 1 to 255 printable characters.") from None

    async def _key_for(self, token: str) -> tuple[jwt.PyJWK | str, str]:
        """The key decides the algorithm. The token's own header never does."""
        if self._settings.jwt_secret:
            return self._settings.jwt_secret.get_secret_value(), "HS256"
        assert self._key_set
        key = await self._key_set.key(jwt.get_unverified_header(token).get("kid"))
        return key, key.algorithm_name
