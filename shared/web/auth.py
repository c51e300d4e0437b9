"""Bearer tokens, checked against a shared secret or an identity provider's key set."""

import asyncio
import time
from dataclasses import dataclass
from functools import lru_cache

import jwt
import structlog
from pydantic import TypeAdapter, ValidationError

from shared.errors import describe
from shared.refusals import Unauthenticated, Unavailable
from shared.settings import TokenSettings
from shared.values import Name

log = structlog.get_logger()

KEY_SET_FRESH_SECONDS = 300
# Tokens with made-up key ids must not turn into a flood of requests to the provider.
KEY_SET_MIN_PAUSE_SECONDS = 2
KEY_SET_TIMEOUT_SECONDS = 3
REMEMBERED_TOKENS = 1024

_subject = TypeAdapter[str](Name)


@dataclass(frozen=True)
class Caller:
    subject: str
    scopes: frozenset[str]


def issue_token(settings: TokenSettings, subject: str, scope: str, seconds: int) -> str:
    if settings.jwt_secret is None:
        raise ValueError("only a JWT_SECRET can sign; with a JWKS_URL, tokens come from the identity provider")
    claims = {"sub": subject, "scope": scope, "aud": settings.jwt_audience, "exp": int(time.time()) + seconds}
    if settings.jwt_issuer:
        claims["iss"] = settings.jwt_issuer
    return jwt.encode(claims, settings.jwt_secret.get_secret_value(), "HS256")


class _KeySet:
    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=KEY_SET_TIMEOUT_SECONDS)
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
                async with asyncio.timeout(KEY_SET_TIMEOUT_SECONDS):
                    keys = await asyncio.to_thread(self._client.get_signing_keys)
                # A symmetric key in a public set would let anyone sign.
                self._keys = {key.key_id: key for key in keys if key.key_type != "oct"}
                self._reachable = True
            except Exception as error:
                log.warning("the key set cannot be fetched", error=describe(error))
                self._reachable = False
            self._fetched_at = time.monotonic()


class Authenticator:
    def __init__(self, settings: TokenSettings) -> None:
        self._settings = settings
        self._key_set = _KeySet(str(settings.jwks_url)) if settings.jwks_url else None
        # A client sends the same token many times. Its signature is checked once for each key.
        self._verify_once = lru_cache(REMEMBERED_TOKENS)(self._verify)

    async def caller(self, authorization: str) -> Caller:
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("Send a token in the header `Authorization: Bearer <token>`.")
        try:
            caller, expires_at = self._verify_once(token := token.strip(), *await self._key_for(token))
        except ValidationError:
            raise Unauthenticated("The token's `sub` must be 1 to 255 printable characters.") from None
        except (jwt.PyJWTError, RecursionError, OverflowError, TypeError) as error:
            raise Unauthenticated(f"The token is not valid. {describe(error)}") from None
        if expires_at <= time.time():
            raise Unauthenticated("The token has expired.")
        return caller

    def _verify(self, token: str, key: jwt.PyJWK | str, algorithm: str) -> tuple[Caller, int]:
        claims = jwt.decode(
            token,
            key,
            algorithms=[algorithm],
            audience=self._settings.jwt_audience,
            issuer=self._settings.jwt_issuer,
            # A provider whose clock is slightly ahead issues tokens "in the future".
            options={"require": ["sub", "exp", "aud"], "verify_iat": False},
        )
        if not isinstance(scope := claims.get("scope", ""), str):
            raise Unauthenticated("The token's `scope` must be a space-separated string.")
        return Caller(_subject.validate_python(claims["sub"]), frozenset(scope.split())), int(claims["exp"])

    async def _key_for(self, token: str) -> tuple[jwt.PyJWK | str, str]:
        """The key decides the algorithm. The token's own header never does."""
        if self._settings.jwt_secret:
            return self._settings.jwt_secret.get_secret_value(), "HS256"
        assert self._key_set
        key = await self._key_set.key(jwt.get_unverified_header(token).get("kid"))
        return key, key.algorithm_name
