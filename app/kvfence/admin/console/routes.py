"""The console's routes. `admin/access.py` says who may use each."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from fastapi import APIRouter, Request, Response

from kvfence.admin.access import may
from kvfence.admin.console.actions import Actions, is_offered
from kvfence.admin.console.forms import in_own_words, key_fields
from kvfence.admin.console.pages import HOME, Pages, redirect, url_of
from kvfence.admin.console.results import place_of
from kvfence.admin.console.sign_in import SignIn
from kvfence.admin.console.submissions import Outcome, Submissions
from kvfence.admin.console.tenant_list import TenantList, TenantSearch
from kvfence.admin.console.tenant_page import TenantPage
from kvfence.admin.console.usage_page import UsageSearch, usage_view
from kvfence.admin.erasures import ErasureReports, ErasuresQuery
from kvfence.admin.guard import OPERATOR, Guard, operator_of
from kvfence.admin.health import Health
from kvfence.admin.inputs import query_of
from kvfence.admin.isolation import MEANINGS
from kvfence.admin.prefixes import PrefixReports
from kvfence.admin.reports import AdminReports
from kvfence.admin.sessions import Sessions
from kvfence.admin.tenants import TenantAdmin
from kvfence.admin.usage import UsageReports
from kvfence.apis.content import Json
from kvfence.errors import RequestError
from kvfence.pipeline.snapshot import PolicySnapshot

REFRESH_SECONDS = 10
_ENGINES = "GET /upstreams"


@dataclass
class Console:
    sessions: Sessions
    guard: Guard
    current: Callable[[], PolicySnapshot]
    health: Health
    reports: AdminReports
    prefixes: PrefixReports
    tenants: TenantAdmin
    usage: UsageReports
    erasures: ErasureReports
    pages: Pages = field(default_factory=Pages)

    @cached_property
    def sign_in(self) -> SignIn:
        return SignIn(self.sessions, self.guard, self.pages)

    @cached_property
    def actions(self) -> Actions:
        return Actions(self.current, self.tenants, self.health)

    @cached_property
    def _submissions(self) -> Submissions:
        return Submissions(self.sessions, self.actions)

    def router(self) -> APIRouter:
        router = APIRouter(prefix=HOME, include_in_schema=False)
        for method, path, handler in (
            ("GET", "/console.css", self._stylesheet),
            ("GET", "/sign-in", self.sign_in.page),
            ("POST", "/sign-in", self.sign_in.with_key),
            ("GET", "/sign-on", self.sign_in.to_provider),
            ("GET", "/sign-on/callback", self.sign_in.from_provider),
            ("POST", "/sign-out", self.sign_in.sign_out),
            ("GET", "", self._isolation),
            ("GET", "/tenants", self._tenants),
            ("GET", "/tenant", self._tenant),
            ("GET", "/key", self._key),
            ("GET", "/usage", self._usage),
            ("GET", "/erasures", self._erasures),
            ("POST", "/action", self._act),
            ("GET", "/action", self._result),
            ("GET", "/{rest:path}", self._elsewhere),
        ):
            router.add_api_route(path, handler, methods=[method])
        return router

    def error_page(self, request: Request, error: RequestError) -> Response:
        if error.status == 401:
            return self.sign_in.asked_of(request)
        view: Json = {"code": error.status, "message": error.message if error.param else in_own_words(error)}
        if may(request.scope[OPERATOR], "GET /console"):
            return self._page(request, "error", error.status, **view)
        return self.pages.for_stranger("error", error.status, **view)

    def _page(
        self, request: Request, template: str, status: int = 200, outcome: Outcome | None = None, **view: object
    ) -> Response:
        operator = operator_of(request)
        common = {
            "has_database": self.usage.has_ledger,
            "plans": list(self.current().policy.plans),
            "form_token": partial(self._submissions.token, request),
            "problems": self.health.problems(operator),
            "operator": operator,
            "sees_engines": may(operator, _ENGINES),
            "offers": partial(is_offered, operator),
            "is_last_holder": self.actions.is_last_holder,
            "outcome": outcome,
            "still_holds": outcome and self.actions.still_holds(outcome.form),
        }
        if outcome and outcome.stage == "failed":
            status = outcome.details["status"]
        return self.pages.render(template, status, **view, **common)

    async def _stylesheet(self, request: Request) -> Response:
        return Response(self.pages.stylesheet, media_type="text/css")

    async def _isolation(self, request: Request) -> Response:
        if not may(operator_of(request), _ENGINES):
            return redirect(url_of("tenants"))
        view: Json = {"summary": self.health.summary(), "upstreams": self.reports.upstreams()}
        view |= {"prefixes": self.prefixes.listed(), "meanings": MEANINGS, "now": time.time()}
        refresh = None if "paused" in request.query_params else REFRESH_SECONDS
        return self._page(request, "isolation", 200, await self._submissions.outcome(request), **view, refresh=refresh)

    async def _tenants(self, request: Request) -> Response:
        tenant_list = TenantList(self.tenants, self.reports, self.usage)
        view = await tenant_list.view(self.current().directory, query_of(request, TenantSearch), operator_of(request))
        return self._page(request, "tenants", 200, await self._submissions.outcome(request), **view)

    async def _tenant(self, request: Request) -> Response:
        name, page = (
            request.query_params.get("id", ""),
            TenantPage(self.tenants, self.reports, self.usage, self.erasures),
        )
        view = await page.view(self.current(), name, operator_of(request))
        return self._page(request, "tenant", 200, await self._outcome_for(request, name), **view, shown=key_fields())

    async def _key(self, request: Request) -> Response:
        name = request.query_params.get("id", "")
        key = self.tenants.key(name, request.query_params.get("key", ""))
        view = {"tenant": self.tenants.existing(name), "key": key, "shown": key_fields(key)}
        return self._page(request, "key", 200, await self._outcome_for(request, name), **view)

    async def _usage(self, request: Request) -> Response:
        search, operator, directory = query_of(request, UsageSearch), operator_of(request), self.current().directory
        if search.format:
            return await self.usage.for_operator(search.query(), operator, directory)
        return self._page(request, "usage", search=search, **await usage_view(self.usage, search, operator, directory))

    async def _erasures(self, request: Request) -> Response:
        query = query_of(request, ErasuresQuery)
        page = await self.erasures.for_operator(query, operator_of(request), self.current().directory)
        return self._page(request, "erasures", query=query, **page)

    async def _act(self, request: Request) -> Response:
        return redirect(url_of("action", form=await self._submissions.submit(request)))

    async def _result(self, request: Request) -> Response:
        outcome = await self._submissions.outcome(request)
        if outcome is None or not is_offered(operator_of(request), outcome.form.action, outcome.form.id):
            message = "That result is not from your present session. The receipts of erases are under Erasures."
            raise RequestError(404, "not_found", message)
        place = place_of(outcome, request.query_params["form"], self.current().directory)
        return redirect(place) if isinstance(place, str) else self._page(request, place[0], 200, outcome, **place[1])

    async def _outcome_for(self, request: Request, name: str) -> Outcome | None:
        """What was done to another tenant, or to an earlier holder of the name, has no place on this one's page."""
        outcome = await self._submissions.outcome(request)
        return outcome if outcome and outcome.premise == self.tenants.existing(name).subject else None

    async def _elsewhere(self, request: Request) -> Response:
        if request.path_params["rest"]:
            raise RequestError(404, "not_found", "The console has no such page.")
        return redirect(HOME)
