"""The routes of the admin API. `admin/access.py` says who may use each."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from kvfence.admin.erasures import ErasureReports, ErasuresQuery
from kvfence.admin.guard import operator_of
from kvfence.admin.health import Health
from kvfence.admin.inputs import AdminInput, NoQuery, body_of, documented, query_of
from kvfence.admin.prefixes import PrefixReports
from kvfence.admin.reports import AdminReports
from kvfence.admin.tenants import TenantAdmin
from kvfence.admin.usage import UsageQuery, UsageReports
from kvfence.apis.content import Json
from kvfence.cache.erasing import EraseQuery
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.live import LivePolicy
from kvfence.policy.models import KeySettings, TenantSettings

MAX_PAGE = 1000


class PageQuery(AdminInput):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = MAX_PAGE


class TenantQuery(AdminInput):
    figures: bool = True


class TenantsQuery(PageQuery, TenantQuery):
    pass


def admin_api(
    policy: LivePolicy[PolicySnapshot],
    health: Health,
    reports: AdminReports,
    prefixes: PrefixReports,
    tenants: TenantAdmin,
    usage: UsageReports,
    erasures: ErasureReports,
) -> APIRouter:
    """A tenant's name may hold slashes, so the routes below a tenant come before the tenant's own."""
    api = APIRouter()

    @api.get("/problems", summary="What is wrong with this process now")
    async def problems(request: Request) -> Json:
        operator = operator_of(request)
        return {
            **({} if operator.is_confined else {"summary": health.summary()}),
            "problems": health.problems(operator),
        }

    @api.post("/upstreams/{name:path}/check", summary="Run the canary now on each replica", status_code=202)
    async def check_upstream(request: Request, name: str) -> Json:
        query_of(request, NoQuery)
        return await health.check_now(operator_of(request), name)

    @api.get("/prefixes", summary="Each public prefix: its tokens, the engines that hold it, and what it has saved")
    async def public_prefixes() -> Json:
        return {"prefixes": prefixes.listed()}

    @api.get("/erasures", summary="Past erases' receipts, the newest first", openapi_extra=documented(ErasuresQuery))
    async def receipts(request: Request) -> Json:
        query = query_of(request, ErasuresQuery)
        return await erasures.for_operator(query, operator_of(request), policy.current.directory)

    _add_state(api, policy, reports, usage)
    _add_keys(api, tenants)
    _add_erase(api, tenants)
    _add_tenant_reads(api, policy, reports, tenants)
    _add_tenant_writes(api, tenants)
    return api


def _add_state(api: APIRouter, policy: LivePolicy[PolicySnapshot], reports: AdminReports, usage: UsageReports) -> None:
    @api.get("/policy", summary="The policy in force in this process, and why its files were rejected, if they were")
    async def policy_state() -> Json:
        rejection = policy.rejection
        state = {"fingerprint": policy.current.fingerprint, "stale": rejection is not None}
        return {"policy": state | (rejection._asdict() if rejection else {})}

    @api.get("/upstreams", summary="Each upstream's health, queue and verdicts, as this process sees them")
    async def upstreams() -> Json:
        return {"upstreams": reports.upstreams()}

    @api.get("/usage", summary="The ledger's rows, or their totals", openapi_extra=documented(UsageQuery))
    async def ledger(request: Request) -> Response:
        return await usage.for_operator(query_of(request, UsageQuery), operator_of(request), policy.current.directory)


def _add_keys(api: APIRouter, tenants: TenantAdmin) -> None:
    @api.get("/tenants/{id:path}/keys", summary="A tenant's keys", openapi_extra=documented(PageQuery))
    async def list_keys(request: Request, id: str) -> Json:
        page = query_of(request, PageQuery)
        keys = [key for key in tenants.keys(id) if key["id"] > page.after]
        return {"keys": keys[: page.limit], "next": keys[page.limit - 1]["id"] if len(keys) > page.limit else None}

    @api.post(
        "/tenants/{id:path}/keys", summary="Issue a key", status_code=201, openapi_extra=documented(body=KeySettings)
    )
    async def issue_key(request: Request, id: str) -> Json:
        return await tenants.issue_key(
            operator_of(request), id, await body_of(request), request.headers.get("idempotency-key")
        )

    changes = documented(body=KeySettings)

    @api.patch("/tenants/{id:path}/keys/{key_id}", summary="Change a key. Null removes a field", openapi_extra=changes)
    async def change_key(request: Request, id: str, key_id: str) -> Json:
        return await tenants.change_key(operator_of(request), id, key_id, await body_of(request))

    @api.delete("/tenants/{id:path}/keys/{key_id}", summary="Revoke a key")
    async def revoke_key(request: Request, id: str, key_id: str) -> Json:
        query_of(request, NoQuery)
        return await tenants.revoke_key(operator_of(request), id, key_id)

    @api.delete("/keys/{key_id}", summary="Revoke a key, whichever tenant of the database has it")
    async def revoke_any_key(request: Request, key_id: str) -> Json:
        query_of(request, NoQuery)
        return await tenants.revoke_key(operator_of(request), None, key_id)


def _add_erase(api: APIRouter, tenants: TenantAdmin) -> None:
    summary = "Erase a tenant, even one that has left the policy, or one of its users or requests"

    @api.delete("/tenants/{id:path}/cache", summary=summary, openapi_extra=documented(EraseQuery))
    async def erase_tenant(request: Request, id: str) -> Json:
        return await tenants.erase(operator_of(request), id, query_of(request, EraseQuery))


def _add_tenant_reads(
    api: APIRouter, policy: LivePolicy[PolicySnapshot], reports: AdminReports, tenants: TenantAdmin
) -> None:
    @api.get("/tenants", summary="A page of tenants, with their figures", openapi_extra=documented(TenantsQuery))
    async def list_tenants(request: Request) -> Json:
        page, directory = query_of(request, TenantsQuery), policy.current.directory
        directory.require_complete()
        names = operator_of(request).names_in(directory, page.after, page.limit + 1)
        found = await tenants.several(names[: page.limit])
        figures = await reports.tenants(found) if page.figures else [{}] * len(found)
        listed = [tenants.described(tenant) | more for tenant, more in zip(found, figures, strict=True)]
        return {"tenants": listed, "next": names[page.limit - 1] if len(names) > page.limit else None}

    @api.get("/tenants/{id:path}", summary="One tenant, with its figures", openapi_extra=documented(TenantQuery))
    async def one_tenant(request: Request, id: str) -> Json:
        query, tenant = query_of(request, TenantQuery), tenants.existing(id)
        return tenants.described(tenant) | (await reports.tenant(tenant) if query.figures else {})


def _add_tenant_writes(api: APIRouter, tenants: TenantAdmin) -> None:
    settings = documented(body=TenantSettings)

    @api.put("/tenants/{id:path}", summary="Create a tenant, or replace its settings", openapi_extra=settings)
    async def put_tenant(request: Request, response: Response, id: str) -> Json:
        tenant, is_new = await tenants.put(
            operator_of(request), id, await body_of(request), request.headers.get("if-none-match") == "*"
        )
        response.status_code = 201 if is_new else 200
        return tenant

    @api.patch("/tenants/{id:path}", summary="Change some of its settings. Null removes one", openapi_extra=settings)
    async def patch_tenant(request: Request, id: str) -> Json:
        return await tenants.patch(operator_of(request), id, await body_of(request))

    @api.delete("/tenants/{id:path}", summary="Revoke a tenant's keys, erase it and remove it. Its usage stays")
    async def remove_tenant(request: Request, id: str) -> Json:
        query_of(request, NoQuery)
        return await tenants.remove(operator_of(request), id)
