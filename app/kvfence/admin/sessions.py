"""A session is a signed cookie and a note that it is open. Any gateway accepts it, and any can end it for all."""

import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import jwt
from fastapi import Request, Response

from kvfence.admin.notes import Notes
from kvfence.apis.content import Json
from kvfence.auth.keys import Keyring, mac
from kvfence.errors import RequestError
from kvfence.upstream.notices import Noticeboard

SESSION_SECONDS = 8 * 3600
SIGN_ON_SESSION_SECONDS = 3600
"""The provider is not asked during a session, so this is how long someone keeps a group that they have lost there."""
ATTEMPT_SECONDS = 600
MAX_COOKIE_CHARS = 4000
SIGN_ON = "/console/sign-on"


class Session(NamedTuple):
    id: str
    proof: Json

    @classmethod
    def new(cls, proof: Json) -> "Session":
        return cls(secrets.token_hex(16), proof)


class Sessions:
    def __init__(self, keyring: Keyring, boards: Sequence[Noticeboard], *credentials: str) -> None:
        """A change in any of the credentials ends every session."""
        self._key = mac(keyring.derive("console"), *(one.encode() for one in credentials))
        self.notes = Notes(boards, self._key_for("notes"), SESSION_SECONDS)
        # Cookies ignore the port, so two consoles on one host need two names.
        self.cookie = "kvfence_" + self._key_for("name").hex()[:8]
        self._attempt_cookie = self.cookie + "_sign_on"

    def new_token(self, purpose: str, content: Json, seconds: int | None = None) -> str:
        expires = int(time.time()) + (seconds or SESSION_SECONDS)
        return jwt.encode({"exp": expires, "content": content}, self._key_for(purpose))

    def content_of(self, purpose: str, token: str) -> Json | None:
        try:
            return dict(jwt.decode(token, self._key_for(purpose), ["HS256"])["content"])
        except (jwt.PyJWTError, RecursionError):
            return None

    def in_cookie(self, request: Request) -> Session | None:
        """The session may have ended."""
        content = self.content_of("open session", request.cookies.get(self.cookie, ""))
        return Session(**content) if content else None

    async def proof_of(self, request: Request) -> Json | None:
        session = self.in_cookie(request)
        return session.proof if session and await self._is_open(session) else None

    async def sign_in(self, request: Request, response: Response, session: Session) -> bool:
        """Returns False if this session has ended. One that the browser had before ends now."""
        seconds = SIGN_ON_SESSION_SECONDS if "person" in session.proof else SESSION_SECONDS
        token = self.new_token("open session", session._asdict(), seconds)
        if len(token) > MAX_COOKIE_CHARS:
            message = (
                "You are in more of the policy's groups than a session can hold. Ask for one group that covers them."
            )
            raise RequestError(403, "too_many_groups", message)
        await self.notes.claim(("session", session.id), {"is_open": True})
        if not await self._is_open(session):
            return False
        if (former := self.in_cookie(request)) and former.id != session.id:
            await self.end(former)
        response.set_cookie(
            self.cookie, token, seconds, path="/console", secure=is_https(request), httponly=True, samesite="strict"
        )
        return True

    async def end(self, session: Session) -> bool:
        """Returns whether other gateways have been told."""
        return await self.notes.post(("session", session.id), {"is_final": True})

    def drop_cookie(self, response: Response) -> None:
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

    async def _is_open(self, session: Session) -> bool:
        return "is_open" in (await self.notes.read(("session", session.id)) or {})

    def _key_for(self, purpose: str) -> bytes:
        return mac(self._key, purpose.encode())


def is_https(request: Request) -> bool:
    """Behind a proxy that ends TLS, only its header or the browser's Origin shows it."""
    hints = request.url.scheme, request.headers.get("x-forwarded-proto", ""), request.headers.get("origin", "")
    return any(hint.startswith("https") for hint in hints)


def require_own_page(request: Request) -> None:
    """SameSite does not stop a page on another port or subdomain."""
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise forged_form()


def forged_form() -> RequestError:
    message = "This form is not from a page of your present session, so nothing was changed. Open the page again."
    return RequestError(403, "forged_form", message)
