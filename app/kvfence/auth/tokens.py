"""Verifies JWTs from the policy's issuers."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jwt

from kvfence.auth.assertions import ASSERTION_TYPE
from kvfence.auth.identity import VerifiedToken, unauthenticated
from kvfence.auth.jwks import KeySet
from kvfence.auth.registration import Registration, is_unconfirmed
from kvfence.errors import DatabaseUnavailableError, RequestError
from kvfence.policy.models import Issuer

MAX_TOKEN_CHARS = 16_384
LEEWAY_SECONDS = 5
_FAULTS = (
    (jwt.ExpiredSignatureError, "has expired"),
    (jwt.ImmatureSignatureError, "is not valid yet"),
    (jwt.InvalidAudienceError, "is for another audience"),
    (jwt.MissingRequiredClaimError, "lacks an expiry or an audience"),
    (jwt.InvalidAlgorithmError, "uses an algorithm that is not allowed"),
)


def looks_like_a_token(credential: str) -> bool:
    return credential.count(".") == 2


def refused(fault: str) -> RequestError:
    return unauthenticated(f"The token {fault}. Get a new one from its issuer.")


def require_issued_to(holder: Registration, token: VerifiedToken) -> None:
    """A token has only a name, so its time tells which holder it is for. A successor allows no doubt."""
    if token.issued_at is None:
        fault = "has no 'iat' claim, which it needs since its tenant's name has had another holder"
        is_for_holder = not holder.is_successor
    else:
        fault = "was issued before its tenant was added"
        is_for_holder = token.issued_at >= holder.began_at - (0 if holder.is_successor else LEEWAY_SECONDS)
    if is_for_holder:
        return
    if is_unconfirmed(holder.incarnation):
        raise DatabaseUnavailableError(
            "This gateway has not been able to confirm the token's tenant. Try again shortly."
        )
    raise refused(fault)


@dataclass(frozen=True, slots=True)
class TrustedIssuer:
    issuer: Issuer
    keys: KeySet


class UnverifiedToken:
    """A parsed JWT. Its claims select the keys to try, and are trusted only once a key verifies the signature."""

    def __init__(self, text: str, trusted: list[TrustedIssuer]) -> None:
        if len(text) > MAX_TOKEN_CHARS:
            raise refused(f"is over {MAX_TOKEN_CHARS} characters long")
        try:
            parts = jwt.decode_complete(text, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            raise refused("is not a JWT") from None
        self._text, self._header = text, parts["header"]
        self._has_audience = parts["payload"].get("aud") is not None
        self._trusted = [one for one in trusted if one.issuer.issuer == parts["payload"].get("iss")]
        if not self._trusted:
            raise refused("is from an issuer that is not trusted")

    def refreshes(self) -> list[Future[None]]:
        return [refresh for one in self._trusted if (refresh := one.keys.refresh_for(self._header.get("kid")))]

    def verify(self) -> tuple[str, str, VerifiedToken]:
        """Returns the tenant that the token names, the id of the key that signed it, and its other claims."""
        issuer, key, claims = self.verified()
        return _tenant_in(claims, issuer), f"jwt:{key.key_id}", self._token(claims)

    def verified(self) -> tuple[Issuer, jwt.PyJWK, dict[str, Any]]:
        fault = "is signed with a key that its issuer does not publish"
        for one in self._trusted:
            for key in one.keys.matching(self._header.get("kid")):
                try:
                    claims = self._claims(one.issuer, key)
                except (jwt.PyJWTError, TypeError, ValueError) as error:
                    fault = next((words for kind, words in _FAULTS if isinstance(error, kind)), "has a bad signature")
                else:
                    return one.issuer, key, claims
        if all(one.keys.failure and not one.keys.keys for one in self._trusted):
            raise RequestError(
                503, "issuer_unavailable", "The keys of the token's issuer cannot be fetched. Try again."
            )
        raise refused(fault)

    def _claims(self, issuer: Issuer, key: jwt.PyJWK) -> dict[str, Any]:
        claims = jwt.decode(
            self._text,
            key.key,
            algorithms=issuer.algorithms,
            audience=issuer.audience,
            issuer=issuer.issuer,
            leeway=LEEWAY_SECONDS,
            options={"require": ["exp"], "verify_aud": self._has_audience, "verify_iat": False, "verify_sub": False},
        )
        if not self._has_audience:
            _require_client(claims, issuer)
        return claims

    def _token(self, claims: dict[str, Any]) -> VerifiedToken:
        subject = _name_in(claims.get("sub"))
        if subject is None and claims.get("sub") is not None:
            raise refused("has a 'sub' claim that is neither text nor a whole number")
        issued_at = claims["iat"] if type(claims.get("iat")) in (int, float) else None
        if self._header.get("typ") != ASSERTION_TYPE:
            return VerifiedToken(subject, claims["iss"], issued_at=issued_at)
        user_issuer = f"{claims['iss']} {claims.get('user_issuer', '')}"
        request_id = str(claims.get("request_id", ""))[:128] or None
        return VerifiedToken(subject, user_issuer, request_id, self._text, issued_at)


def _require_client(claims: dict[str, Any], issuer: Issuer) -> None:
    """Cognito's access tokens have no `aud`. Their `client_id` holds what its ID tokens have there."""
    if "client_id" not in claims:
        raise jwt.MissingRequiredClaimError("aud")
    if claims["client_id"] not in issuer.audience:
        raise jwt.InvalidAudienceError


def is_for_a_tenant(claims: dict[str, Any], issuer: Issuer) -> bool:
    """Whether verified claims are of the kind that this issuer's tenants send, whoever else they are for."""
    named = claims.get("aud") or claims.get("client_id")
    is_accepted = any(one in issuer.audience for one in (named if isinstance(named, list) else [named]))
    return claims["iss"] == issuer.issuer and is_accepted and claims.get(issuer.tenant_claim) is not None


def _tenant_in(claims: dict[str, Any], issuer: Issuer) -> str:
    claim = claims.get(issuer.tenant_claim)
    # Keycloak's `organization` is a list of names, or a map from each name to its attributes.
    named = list(claim) if isinstance(claim, list | dict) else [claim]
    if len(named) != 1 or (tenant := _name_in(named[0])) is None:
        raise refused(f"has no '{issuer.tenant_claim}' claim that names one tenant")
    return tenant


def _name_in(claim: object) -> str | None:
    return str(claim) if type(claim) in (str, int) else None
