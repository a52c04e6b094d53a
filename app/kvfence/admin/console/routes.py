"""The console's routes. `admin/access.py` says who may use each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from kvfence.admin.access import may
from kvfence.admin.console.actions import ActionForm, Actions, is_offered
from kvfence.admin.console.pages import Pages, tenant_url
from kvfence.admin.console.sign_in import SIGN_IN, SignIn
from kvfence.admin.console.tenant_list import TenantList, TenantSearch
from kvfence.admin.console.tenant_page import TenantPage
from kvfence.admin.guard import OPERATOR, Guard, operator_of
from kvfence.admin.health import Health
from kvfence.admin.inputs import form_of, query_of, validated
from kvfence.admin.prefixes import PrefixReports
from kvfence.admin.reports import AdminReports
from kvfence.admin.sessions import Sessions
from kvfence.errors import RequestError
from kvfence.pipeline.snapshot import PolicySnapshot

_ENGINES = "GET /upstreams"


@dataclass
class Console:
    sessions: Sessions
    guard: Guard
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
        """Returns a path that signs in whoever opens it as the admin, for as long as a session lasts."""
        return f"{SIGN_IN}?token={self.sessions.new_token('link', {'admin': True})}"

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/console", include_in_schema=False)
        sign_in = SignIn(self.sessions, self.guard, self.pages)
        for method, path, handler in (
            ("GET", "/console.css", self._stylesheet),
            ("GET", "/sign-in", sign_in.page),
            ("POST", "/sign-in", sign_in.with_key),
            ("GET", "/sign-on", sign_in.to_provider),
            ("GET", "/sign-on/callback", sign_in.from_provider),
            ("POST", "/sign-out", self._sign_out),
            ("GET", "", self._isolation),
            ("GET", "/tenants", self._tenants),
            ("GET", "/tenant", self._tenant),
            ("POST", "/tenant", self._act),
            ("GET", "/{rest:path}", self._elsewhere),
        ):
            router.add_api_route(path, handler, methods=[method])
        return router

    def error_page(self, request: Request, error: RequestError) -> Response:
        if error.status == 401:
            return RedirectResponse(SIGN_IN, 303)
        if may(request.scope[OPERATOR], "GET /console") and self.sessions.proof_of(request):
            return self._page(request, "error", error.status, error=error)
        return self.pages.for_stranger("error", error.status, error=error)

    def _page(self, request: Request, template: str, status: int = 200, **view: object) -> Response:
        operator = operator_of(request)
        common = {
            "has_database": self.has_database,
            "plans": list(self.current().policy.plans),
            "form_token": self.sessions.form_token(request),
            "problems": self.health.problems(operator),
            "operator": operator,
            "sees_engines": may(operator, _ENGINES),
            "offers": partial(is_offered, operator),
        }
        return self.pages.render(template, status, **view, **common)

    async def _stylesheet(self, request: Request) -> Response:
        return Response(self.pages.stylesheet, media_type="text/css")

    async def _sign_out(self, request: Request) -> Response:
        await self._own_form(request)
        self.sessions.sign_out(response := RedirectResponse(SIGN_IN, 303))
        return response

    async def _isolation(self, request: Request) -> Response:
        if not may(operator_of(request), _ENGINES):
            return RedirectResponse("/console/tenants", 303)
        return self._page(request, "isolation", upstreams=self.reports.upstreams(), prefixes=self.prefixes.listed())

    async def _tenants(self, request: Request) -> Response:
        search = query_of(request, TenantSearch)
        view = await self.tenant_list.view(self.current().directory, search, operator_of(request))
        return self._page(request, "tenants", **view)

    async def _tenant(self, request: Request) -> Response:
        view = await self.tenant_page.view(self.current(), request.query_params.get("id", ""))
        return self._page(request, "tenant", **view, done=request.query_params.get("done"))

    async def _act(self, request: Request) -> Response:
        form = validated(ActionForm, await self._own_form(request))
        if result := await self.actions.perform(form, operator_of(request)):
            return self._page(request, result.template, 200, **result.view, form=form)
        return RedirectResponse(f"{tenant_url(form.id)}&done={form.action}", 303)

    async def _elsewhere(self, request: Request) -> Response:
        if request.path_params["rest"]:
            raise RequestError(404, "not_found", "The console has no such page.")
        return RedirectResponse("/console", 303)

    async def _own_form(self, request: Request) -> dict[str, str]:
        form = await form_of(request)
        self.sessions.require_own_form(request, form.pop("form_token", ""))
        return form
