"""A session is a signed cookie, so any worker or replica accepts it. A new admin key or provider ends them all."""

import hmac
import secrets
import time

import jwt
from fastapi import Request, Response

from kvfence.apis.content import Json
from kvfence.auth.keys import Keyring, mac
from kvfence.errors import RequestError

SESSION_SECONDS = 8 * 3600
SIGN_ON_SESSION_SECONDS = 3600
"""The provider is not asked during a session, so this is how long someone keeps a group that they have lost there."""
ATTEMPT_SECONDS = 600
MAX_COOKIE_CHARS = 4000
SIGN_ON = "/console/sign-on"


class Sessions:
    def __init__(self, keyring: Keyring, *credentials: str) -> None:
        self._key = mac(keyring.derive("console"), *(one.encode() for one in credentials))
        # Cookies ignore the port, so two consoles on one host need two names.
        self.cookie = "kvfence_" + self._key_for("name").hex()[:8]
        self._attempt_cookie = self.cookie + "_sign_on"

    def new_token(self, purpose: str, content: Json, seconds: int | None = None) -> str:
        expires = int(time.time()) + (seconds or SESSION_SECONDS)
        return jwt.encode({"exp": expires, "jti": secrets.token_hex(8), "content": content}, self._key_for(purpose))

    def content_of(self, purpose: str, token: str) -> Json | None:
        try:
            return dict(jwt.decode(token, self._key_for(purpose), ["HS256"])["content"])
        except (jwt.PyJWTError, RecursionError):
            return None

    def proof_of(self, request: Request) -> Json | None:
        return self.content_of("session", request.cookies.get(self.cookie, ""))

    def sign_in(self, request: Request, response: Response, proof: Json) -> None:
        seconds = SIGN_ON_SESSION_SECONDS if "person" in proof else SESSION_SECONDS
        token = self.new_token("session", proof, seconds)
        if len(token) > MAX_COOKIE_CHARS:
            message = (
                "You are in more of the policy's groups than a session can hold. Ask for one group that covers them."
            )
            raise RequestError(403, "too_many_groups", message)
        response.set_cookie(
            self.cookie, token, seconds, path="/console", secure=is_https(request), httponly=True, samesite="strict"
        )

    def sign_out(self, response: Response) -> None:
        response.delete_cookie(self.cookie, path="/console")

    def begin_attempt(self, request: Request, response: Response, attempt: Json) -> None:
        """The browser comes back from the provider's site, and would withhold a strict cookie."""
        token = self.new_token("attempt", attempt, ATTEMPT_SECONDS)
        response.set_cookie(
            self._attempt_cookie, token, ATTEMPT_SECONDS, path=SIGN_ON, secure=is_https(request), httponly=True
        )

    def attempt_of(self, request: Request) -> Json | None:
        return self.content_of("attempt", request.cookies.get(self._attempt_cookie, ""))

    def end_attempt(self, response: Response) -> None:
        response.delete_cookie(self._attempt_cookie, path=SIGN_ON)

    def form_token(self, request: Request) -> str:
        return mac(self._key_for("form"), request.cookies.get(self.cookie, "").encode()).hex()

    def require_own_form(self, request: Request, token: str) -> None:
        """SameSite does not stop a page on another port or subdomain, so each form also carries a token."""
        is_own = request.headers.get("sec-fetch-site", "same-origin") in ("same-origin", "none")
        if not (is_own and hmac.compare_digest(token.encode(), self.form_token(request).encode())):
            raise RequestError(403, "forged_form", "This form is not from your session's page. Nothing was changed.")

    def _key_for(self, purpose: str) -> bytes:
        return mac(self._key, purpose.encode())


def is_https(request: Request) -> bool:
    """Behind a proxy that ends TLS, only its header or the browser's Origin shows it."""
    hints = request.url.scheme, request.headers.get("x-forwarded-proto", ""), request.headers.get("origin", "")
    return any(hint.startswith("https") for hint in hints)
