"""The ways into the console, which are a key, the demo's link and single sign-on, and the way out."""

import re
from typing import TYPE_CHECKING

from fastapi import Request, Response

from kvfence.admin.access import decide
from kvfence.admin.console.pages import HOME, Pages, redirect, url_of
from kvfence.admin.guard import OPERATOR, Guard
from kvfence.admin.inputs import form_of
from kvfence.admin.sessions import SIGN_ON, Session, Sessions, is_https, require_own_page
from kvfence.errors import RequestError

if TYPE_CHECKING:
    from kvfence.admin.sign_on import SignOn

_OWN_PAGE = re.compile(r"/console([/?][!-~]{0,1800})?")
_UNTOLD = (
    "You are signed out in this browser. Neither the database nor Redis took note of it, so a copy of your cookie "
    "could work again until it expires. To end every session, change the admin key."
)
_DEAD_LINK = "That link has been signed out of, has expired, or is for another gateway. Sign in with a key."


class SignIn:
    def __init__(self, sessions: Sessions, guard: Guard, pages: Pages) -> None:
        self._sessions, self._guard, self._pages = sessions, guard, pages

    def link(self) -> str:
        """Returns a path that opens one session as the admin. Signing out of that ends the link too."""
        return url_of("sign-in", token=self._sessions.new_token("link", Session.new({"admin": True})._asdict()))

    def asked_of(self, request: Request) -> Response:
        """Sends a stranger to sign in, and then back to the page that they asked for."""
        wanted = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        return redirect(url_of("sign-in", next=wanted if request.method == "GET" and wanted != HOME else None))

    async def page(self, request: Request) -> Response:
        query = request.query_params
        if token := query.get("token"):
            session = self._sessions.content_of("link", token)
            welcome = session and await self._welcome(request, Session(**session), self._onward(HOME))
            return welcome or self._form(HOME, _DEAD_LINK)
        wanted = _own_page(query.get("next"))
        if request.headers.get("sec-fetch-site") == "cross-site":
            return self._onward(wanted)
        return self._form(wanted, warning=_UNTOLD if "untold" in query else None)

    async def with_key(self, request: Request) -> Response:
        form = await form_of(request)
        proof, wanted = self._guard.proof_of_key(form.get("key", "")), _own_page(form.get("next"))
        welcome = self._guard.operator_with(proof) and await self._welcome(
            request, Session.new(proof), redirect(wanted)
        )
        return welcome or self._form(wanted, "That is neither an operator's key nor this gateway's admin key.")

    async def to_provider(self, request: Request) -> Response:
        """The headers can be trusted this far, since the provider sends a browser only to a registered address."""
        host = request.headers.get("x-forwarded-host", request.url.netloc).partition(",")[0].strip()
        url, attempt = await self._sign_on().begin(f"http{'s' * is_https(request)}://{host}{SIGN_ON}/callback")
        attempt["next"] = _own_page(request.query_params.get("next"))
        self._sessions.begin_attempt(request, response := redirect(url), attempt)
        return response

    async def from_provider(self, request: Request) -> Response:
        attempt = self._sessions.attempt_of(request)
        proof = await self._sign_on().finish(attempt, request.query_params)
        self._sessions.end_attempt(response := self._onward(_own_page((attempt or {}).get("next"))))
        await self._welcome(request, Session.new(proof), response)
        return response

    async def sign_out(self, request: Request) -> Response:
        """It takes no form token, so that it works from a tab of an earlier session."""
        require_own_page(request)
        session = self._sessions.in_cookie(request)
        is_told = session is None or await self._sessions.end(session)
        self._sessions.drop_cookie(response := redirect(url_of("sign-in", untold=None if is_told else "1")))
        return response

    def _sign_on(self) -> "SignOn":
        if self._guard.sign_on is None:
            raise RequestError(404, "not_found", "Single sign-on is off. Set KVFENCE_OIDC_ISSUER on the gateway.")
        return self._guard.sign_on

    def _onward(self, url: str) -> Response:
        """A browser that has come from another site withholds a strict cookie, even after a redirect."""
        return self._pages.for_stranger("onward", url=url)

    def _form(self, wanted: str, refusal: str | None = None, warning: str | None = None) -> Response:
        view = {"refusal": refusal, "warning": warning, "has_sign_on": self._guard.sign_on is not None}
        return self._pages.for_stranger("sign_in", 401 if refusal else 200, wanted=wanted, **view)

    async def _welcome(self, request: Request, session: Session, response: Response) -> Response | None:
        operator = self._guard.operator_with(session.proof)
        if refusal := decide(operator, "GET /console"):
            request.scope[OPERATOR] = operator
            raise refusal
        if not await self._sessions.sign_in(request, response, session):
            return None
        request.scope[OPERATOR] = operator
        return response


def _own_page(url: str | None) -> str:
    return url if url and _OWN_PAGE.fullmatch(url) else HOME
