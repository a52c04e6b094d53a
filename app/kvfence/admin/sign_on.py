"""Single sign-on by OpenID Connect, for the console and for bearer tokens. It is imported only where it is set up."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from joserfc.errors import JoseError

from kvfence.apis.content import Json
from kvfence.auth.identity import unauthenticated
from kvfence.auth.jwks import COOLDOWN_SECONDS, FETCH_SECONDS, KeySet
from kvfence.auth.tokens import TrustedIssuer, UnverifiedToken, is_for_a_tenant, refused
from kvfence.errors import RequestError
from kvfence.policy.models import Issuer, Policy
from kvfence.settings import Settings
from kvfence.telemetry.logs import Log

PROVIDER_SECONDS = 10
MAX_CALLS = 8
"""Anyone who reaches the port can make the gateway call the provider."""
_MAX_NAME_CHARS = 255
_SCOPES = ("profile", "email", "groups")


class SignOn:
    def __init__(self, settings: Settings, policy: Callable[[], Policy], log: Log) -> None:
        self._issuer, self._client_id = str(settings.oidc_issuer).rstrip("/"), str(settings.oidc_client_id)
        self._groups_claim, self._policy, self._log = settings.oidc_groups_claim, policy, log
        self._client: Any = OAuth().register(
            "provider",
            client_id=self._client_id,
            client_secret=settings.oidc_client_secret and settings.oidc_client_secret.get_secret_value(),
            server_metadata_url=f"{self._issuer}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "timeout": FETCH_SECONDS},
        )
        self._trusted: TrustedIssuer | None = None
        self._discovering, self._next_attempt = asyncio.Lock(), 0.0
        self._calls = asyncio.Semaphore(MAX_CALLS)

    async def begin(self, redirect_uri: str) -> tuple[str, Json]:
        """Returns the provider's page, and what the browser must bring back: the state, nonce and PKCE verifier."""
        await self.discovered()
        # Some providers give groups only for a scope of that name, and others refuse a scope that they do not know.
        offered = self._client.server_metadata.get("scopes_supported") or ()
        scope = " ".join(["openid", *(name for name in _SCOPES if name in offered)])
        attempt = await self._client.create_authorization_url(redirect_uri, scope=scope)
        return attempt.pop("url"), {**attempt, "redirect_uri": redirect_uri}

    async def finish(self, attempt: Json | None, reply: Mapping[str, str]) -> Json:
        """Returns the proof of whoever the provider has sent back."""
        if attempt is None or reply.get("state") != attempt["state"]:
            raise _failed("That sign-on was not begun in this browser, or took too long. Try again.")
        if "code" not in reply:
            raise _failed("The provider did not sign you on. Try again, or ask its admin.")
        issuer = (await self.discovered()).issuer.issuer
        expected = {"iss": {"essential": True, "value": issuer}, "aud": {"essential": True, "value": self._client_id}}
        try:
            async with self._calling():
                token = await self._client.fetch_access_token(
                    attempt["redirect_uri"], code=reply["code"], code_verifier=attempt["code_verifier"]
                )
                claims = await self._client.parse_id_token(token, attempt["nonce"], expected)
        except (AuthlibBaseError, JoseError) as error:
            self._log.warning("sign_on_refused", cause=str(error.error)[:64], fix="check the client's id and secret")
            raise _failed("The provider's answer was not accepted. Try again. The log has the cause.") from None
        return self._proof_in(claims or {})

    async def proof_of_token(self, text: str) -> Json:
        token = UnverifiedToken(text, [await self.discovered()])
        if refreshes := token.refreshes():
            await asyncio.wait(map(asyncio.wrap_future, refreshes), timeout=FETCH_SECONDS + 1)
        claims = token.verified()[2]
        if any(is_for_a_tenant(claims, issuer) for issuer in self._policy().jwt):
            raise unauthenticated("This token is a tenant's. Get one whose only audience is KVFENCE_OIDC_CLIENT_ID.")
        return self._proof_in(claims)

    def _proof_in(self, claims: Mapping[str, Any]) -> Json:
        """Only the groups that the policy names are kept, since a cookie could not hold some people's all."""
        subject, claimed = claims.get("sub"), claims.get(self._groups_claim)
        if not (subject and isinstance(subject, str)):
            raise refused("has no 'sub' claim, so the audit log could not name you")
        names = (claims.get("email"), claims.get("preferred_username"), subject)
        name = next(name for name in names if name and isinstance(name, str))
        known = {group for entry in self._policy().operators.values() for group in entry.groups}
        groups = known.intersection(map(str, claimed) if isinstance(claimed, list) else [str(claimed or "")])
        return {"person": [subject[:_MAX_NAME_CHARS], name[:_MAX_NAME_CHARS]], "groups": sorted(groups)}

    async def discovered(self) -> TrustedIssuer:
        """The provider is first asked when it is needed, so a gateway starts while it is away."""
        async with self._discovering:
            if self._trusted is None:
                if time.monotonic() < self._next_attempt:
                    raise _unavailable()
                try:
                    async with self._calling():
                        self._trusted = self._trust(await self._client.load_server_metadata())
                finally:
                    self._next_attempt = time.monotonic() + COOLDOWN_SECONDS
            return self._trusted

    def _trust(self, metadata: Json) -> TrustedIssuer:
        if str(metadata.get("issuer")).rstrip("/") != self._issuer or not metadata.get("authorization_endpoint"):
            metadata.clear()  # Authlib would keep it for good.
            self._log.error("provider_unavailable", cause="it names another issuer", fix="correct KVFENCE_OIDC_ISSUER")
            raise _unavailable()
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if self._client.client_secret and "client_secret_basic" not in methods:
            self._client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
        issuer = Issuer(issuer=metadata["issuer"], audience=(self._client_id,), jwks_url=metadata["jwks_uri"])
        return TrustedIssuer(issuer, KeySet(metadata["jwks_uri"], is_file=False))

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(PROVIDER_SECONDS), self._calls:
                yield
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, LookupError, TypeError) as error:
            self._log.error("provider_unavailable", cause=type(error).__name__, fix="check KVFENCE_OIDC_ISSUER")
            raise _unavailable() from None


def _failed(message: str) -> RequestError:
    return RequestError(400, "sign_on_failed", message)


def _unavailable() -> RequestError:
    message = "The sign-on's provider cannot be used now. Try again, or use a key. The log has the cause."
    return RequestError(503, "issuer_unavailable", message)
