"""The console's routes. Only the sign-in page and the stylesheet are open."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from kvfence.admin.console.actions import ActionForm, Actions
from kvfence.admin.console.pages import Pages, tenant_url
from kvfence.admin.console.sessions import Sessions
from kvfence.admin.console.tenant_list import TenantList, TenantSearch
from kvfence.admin.console.tenant_page import TenantPage
from kvfence.admin.health import Health
from kvfence.admin.inputs import query_of, raw_body, validated
from kvfence.admin.prefixes import PrefixReports
from kvfence.admin.reports import AdminReports
from kvfence.errors import BadRequestError, RequestError, admin_api_off
from kvfence.pipeline.snapshot import PolicySnapshot

MAX_FORM_BYTES = 16 * 2**10
_SIGN_IN = "/console/sign-in"

Handler = Callable[[Request], Awaitable[Response]]


@dataclass
class Console:
    sessions: Sessions
    current: Callable[[], PolicySnapshot]
    health: Health
    reports: AdminReports
    prefixes: PrefixReports
    tenant_list: TenantList
    tenant_page: TenantPage
    actions: Actions
    has_database: bool
    pages: Pages = field(default_factory=Pages)

    def sign_in_path(self) -> str:
        """Returns a path that signs in whoever opens it, for as long as a session lasts."""
        return f"{_SIGN_IN}?token={self.sessions.new_token('link')}"

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/console", include_in_schema=False)
        router.get("/console.css")(self._stylesheet)
        for method, path, handler in (
            ("GET", "/sign-in", self._sign_in_page),
            ("POST", "/sign-in", self._sign_in),
            ("POST", "/sign-out", self._signed_in(self._sign_out)),
            ("GET", "", self._signed_in(self._isolation)),
            ("GET", "/tenants", self._signed_in(self._tenants)),
            ("GET", "/tenant", self._signed_in(self._tenant)),
            ("POST", "/tenant", self._signed_in(self._act)),
            ("GET", "/{rest:path}", self._signed_in(self._elsewhere)),
        ):
            router.add_api_route(path, self._with_error_page(handler), methods=[method])
        return router

    def _signed_in(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            return await handler(request) if self.sessions.is_signed_in(request) else RedirectResponse(_SIGN_IN, 303)

        return guarded

    def _with_error_page(self, handler: Handler) -> Handler:
        async def explained(request: Request) -> Response:
            try:
                if not self.sessions.is_possible:
                    raise admin_api_off()
                return await handler(request)
            except RequestError as error:
                return self._page(request, "error", error.status, error=error)

        return explained

    def _page(self, request: Request, template: str, status: int = 200, **view: object) -> Response:
        if not self.sessions.is_signed_in(request):
            return self.pages.render(template, status, **view, form_token=None, problems=[])
        common = {"has_database": self.has_database, "plans": list(self.current().policy.plans)}
        token, problems = self.sessions.form_token(request), self.health.problems()
        return self.pages.render(template, status, **view, **common, form_token=token, problems=problems)

    async def _stylesheet(self) -> Response:
        return Response(self.pages.stylesheet, media_type="text/css")

    async def _sign_in_page(self, request: Request) -> Response:
        token = request.query_params.get("token")
        if token and self.sessions.is_valid("link", token):
            return self._welcome(request)
        refusal = token and "That link has expired, or is for another gateway."
        return self._page(request, "sign_in", 401 if refusal else 200, refusal=refusal)

    async def _sign_in(self, request: Request) -> Response:
        if self.sessions.is_admin_key((await _form_of(request)).get("key", "")):
            return self._welcome(request)
        return self._page(request, "sign_in", 401, refusal="That is not this gateway's admin key.")

    def _welcome(self, request: Request) -> Response:
        self.sessions.sign_in(request, response := RedirectResponse("/console", 303))
        return response

    async def _sign_out(self, request: Request) -> Response:
        await self._own_form(request)
        self.sessions.sign_out(response := RedirectResponse(_SIGN_IN, 303))
        return response

    async def _isolation(self, request: Request) -> Response:
        return self._page(request, "isolation", upstreams=self.reports.upstreams(), prefixes=self.prefixes.listed())

    async def _tenants(self, request: Request) -> Response:
        view = await self.tenant_list.view(self.current().directory, query_of(request, TenantSearch))
        return self._page(request, "tenants", **view)

    async def _tenant(self, request: Request) -> Response:
        view = await self.tenant_page.view(self.current(), request.query_params.get("id", ""))
        return self._page(request, "tenant", **view, done=request.query_params.get("done"))

    async def _act(self, request: Request) -> Response:
        form = validated(ActionForm, await self._own_form(request))
        if result := await self.actions.perform(form):
            return self._page(request, result.template, 200, **result.view, form=form)
        return RedirectResponse(f"{tenant_url(form.id)}&done={form.action}", 303)

    async def _elsewhere(self, request: Request) -> Response:
        if request.path_params["rest"]:
            raise RequestError(404, "not_found", "The console has no such page.")
        return RedirectResponse("/console", 303)

    async def _own_form(self, request: Request) -> dict[str, str]:
        form = await _form_of(request)
        self.sessions.require_own_form(request, form.pop("form_token", ""))
        return form


async def _form_of(request: Request) -> dict[str, str]:
    try:
        return dict(parse_qsl((await raw_body(request, MAX_FORM_BYTES)).decode(), keep_blank_values=True))
    except ValueError:
        raise BadRequestError("invalid_form", "The form cannot be read.") from None
