"""The ways into the console: a key, the demo's link, and single sign-on."""

from typing import TYPE_CHECKING

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from kvfence.admin.access import decide
from kvfence.admin.console.pages import Pages
from kvfence.admin.guard import OPERATOR, Guard
from kvfence.admin.inputs import form_of
from kvfence.admin.sessions import SIGN_ON, Sessions, is_https
from kvfence.apis.content import Json
from kvfence.errors import RequestError

if TYPE_CHECKING:
    from kvfence.admin.sign_on import SignOn

SIGN_IN = "/console/sign-in"


class SignIn:
    def __init__(self, sessions: Sessions, guard: Guard, pages: Pages) -> None:
        self._sessions, self._guard, self._pages = sessions, guard, pages

    async def page(self, request: Request) -> Response:
        if not (token := request.query_params.get("token")):
            return self._form()
        if proof := self._sessions.content_of("link", token):
            return self._welcome(request, proof, RedirectResponse("/console", 303))
        return self._form("That link has expired, or is for another gateway.")

    async def with_key(self, request: Request) -> Response:
        proof = self._guard.proof_of_key((await form_of(request)).get("key", ""))
        if self._guard.operator_with(proof):
            return self._welcome(request, proof, RedirectResponse("/console", 303))
        return self._form("That is neither an operator's key nor this gateway's admin key.")

    async def to_provider(self, request: Request) -> Response:
        """The headers can be trusted this far, since the provider sends a browser only to a registered address."""
        host = request.headers.get("x-forwarded-host", request.url.netloc).partition(",")[0].strip()
        url, attempt = await self._sign_on().begin(f"http{'s' * is_https(request)}://{host}{SIGN_ON}/callback")
        self._sessions.begin_attempt(request, response := RedirectResponse(url, 303), attempt)
        return response

    async def from_provider(self, request: Request) -> Response:
        proof = await self._sign_on().finish(self._sessions.attempt_of(request), request.query_params)
        # A redirect would still count as coming from the provider's site, and so would lack the strict cookie.
        self._sessions.end_attempt(response := self._pages.for_stranger("signed_on"))
        return self._welcome(request, proof, response)

    def _sign_on(self) -> "SignOn":
        if self._guard.sign_on is None:
            raise RequestError(404, "not_found", "Single sign-on is off. Set KVFENCE_OIDC_ISSUER on the gateway.")
        return self._guard.sign_on

    def _form(self, refusal: str | None = None) -> Response:
        has_sign_on = self._guard.sign_on is not None
        return self._pages.for_stranger("sign_in", 401 if refusal else 200, refusal=refusal, has_sign_on=has_sign_on)

    def _welcome(self, request: Request, proof: Json, response: Response) -> Response:
        operator = request.scope[OPERATOR] = self._guard.operator_with(proof)
        if refusal := decide(operator, "GET /console"):
            raise refusal
        self._sessions.sign_in(request, response, proof)
        return response
