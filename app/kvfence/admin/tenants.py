"""Creates, changes and removes the database's tenants and their keys. Each change is audited once it has committed."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import orjson
from pydantic import TypeAdapter

from kvfence.admin.access import may
from kvfence.admin.departures import Departures
from kvfence.admin.erasures import note_owed_erase
from kvfence.admin.inputs import checked_value, invalid, validated
from kvfence.apis.content import Json
from kvfence.auth.keys import Keyring, api_key_from, digest_of, mac, new_api_key
from kvfence.auth.operators import Operator
from kvfence.auth.registration import YEAR_9999, IssuedKey
from kvfence.auth.tenant import Tenant
from kvfence.cache.erasing import EraseQuery, Eraser
from kvfence.cache.receipt import without_engines_details
from kvfence.errors import RequestError, StoreUnavailableError, key_not_found, needs_database, tenant_not_found
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.budgets import why_key_unpriced, why_unpriced
from kvfence.policy.live import LivePolicy
from kvfence.policy.loader import faulty_disabled_rules, why_no_plan
from kvfence.policy.models import (
    ApiKey,
    CachePolicy,
    KeySettings,
    LimitPolicy,
    SanitizePolicy,
    SemanticPolicy,
    TenantSettings,
)
from kvfence.policy.values import ADMIN, TenantName
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.commands import quoted

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry
    from kvfence.registry.tenants import TenantTable

_READS_AS_A_ROUTE = re.compile(r".+/(cache|keys|keys/[^/]*)|(.*/)?\.\.?(/.*)?")
_TENANT_NAME = TypeAdapter[str](TenantName)
MAX_KEY_MODELS = 100
_SETTING_NAMES = frozenset(
    name
    for model in (TenantSettings, CachePolicy, SemanticPolicy, SanitizePolicy, LimitPolicy, KeySettings)
    for name in model.model_fields
)

Result = TypeVar("Result")


class TenantAdmin:
    def __init__(
        self,
        policy: LivePolicy[PolicySnapshot],
        registry: "Registry | None",
        keyring: Keyring,
        erase: Eraser,
        audit: AuditLog,
        departures: Departures,
    ) -> None:
        self._departures = departures
        self._policy, self._registry, self._keyring, self._erase, self._audit = policy, registry, keyring, erase, audit

    def existing(self, name: str) -> Tenant:
        directory = self._policy.current.directory
        if (tenant := directory.find(name)) is None:
            directory.require_complete()
            raise tenant_not_found()
        return tenant

    async def several(self, names: list[str]) -> list[Tenant]:
        """Builds those that are not in use without keeping them, and lets requests run in between."""
        found = []
        for name in names:
            found.append(self._policy.current.directory.find(name, keep=False))
            await asyncio.sleep(0)
        return [tenant for tenant in found if tenant]

    def described(self, tenant: Tenant) -> Json:
        registration = tenant.registration
        return {
            "tenant": tenant.id,
            "incarnation": tenant.holder.incarnation,
            "source": "database" if registration else "file",
            "file": None if registration else self._policy.tenant_files.get(tenant.id),
            "plan": tenant.plan,
            "disabled": tenant.disabled,
            "settings": orjson.loads(registration.settings) if registration else None,
        }

    async def put(self, by: Operator, name: str, settings: Json, only_if_new: bool = False) -> tuple[Json, bool]:
        """Returns the tenant, and whether it is new."""
        self._require_writable(name)
        if _READS_AS_A_ROUTE.fullmatch(name):
            raise invalid("id", "cannot end in /cache, /keys or /keys/…, or have . or .. between slashes")
        self._check(by, settings, settings)

        def replace(old: Json | None) -> Json:
            if only_if_new and old not in (None, settings):
                raise RequestError(412, "tenant_exists", "This tenant exists, with other settings. Change it instead.")
            return settings

        return await self._save(by, name, replace, settings)

    async def patch(self, by: Operator, name: str, changes: Json) -> Json:
        self._require_writable(name)

        def merge(old: Json | None) -> Json:
            if old is None:
                raise tenant_not_found()
            self._check(by, settings := _merged(old, changes), changes)
            return settings

        return (await self._save(by, name, merge, changes))[0]

    async def remove(self, by: Operator, name: str) -> Json:
        def remove(table: "TenantTable") -> Tenant:
            removed = table.remove(name)
            for key in removed.keys:
                self._audit.event("key_revoked", tenant=name, key_id=key.id, **by.in_audit(name))
            self._audit.event("tenant_removed", tenant=name, **by.in_audit(name))
            return self._policy.current.directory.tenant_from(removed)

        registry = self._require_writable(name)
        removed = await self._write(name, remove)
        try:
            return await self._erase(removed, by)
        except RequestError as error:
            cause = "the database"
            if isinstance(error, StoreUnavailableError):
                cause = "Redis"
                await note_owed_erase(registry, removed, by)
            message = (
                f"The tenant is removed, and its keys are revoked. Its erase is not finished, since {cause} did not "
                f"answer. When that is back, remove it again for a receipt: `kvfence tenant remove -- {quoted(name)}`."
            )
            raise RequestError(error.status, error.code, message, headers=error.headers) from None

    async def erase(self, by: Operator, name: str, query: EraseQuery) -> Json:
        tenant = self._policy.current.directory.find(checked_name(name))
        receipt = await self._erase(tenant or await self._departed(name), by, query)
        return {**(without_engines_details(receipt) if by.is_confined else receipt), "in_policy": tenant is not None}

    async def _departed(self, name: str) -> Tenant:
        """A receipt for a mistyped name would pass for proof that the real tenant was erased."""
        directory = self._policy.current.directory
        directory.require_complete()
        if tenant := directory.last_holder_of(name):
            return tenant
        if await self._departures.has_left_traces(directory.tenant_of(name)):
            return directory.tenant_of(name)
        message = "No tenant is known to have had this name, so nothing was erased. GET /tenants lists them."
        raise RequestError(404, "tenant_not_found", message)

    def keys(self, name: str) -> list[Json]:
        return [_described_key(key) for key in self.existing(name).api_keys()]

    def key(self, name: str, key_id: str) -> Json:
        if key := next((key for key in self.existing(name).api_keys() if key.id == key_id), None):
            return _described_key(key)
        raise key_not_found()

    async def issue_key(self, by: Operator, name: str, body: Json, idempotency_key: str | None = None) -> Json:
        self._require_writable(name)
        from kvfence.registry.tenants import KeyOrder

        wanted = self._checked_key(by, name, body, body)
        idempotency_key = idempotency_key and _bound_to(by, idempotency_key)

        def make(nonce: str) -> str:
            if not idempotency_key:
                return new_api_key()
            return api_key_from(
                mac(self._keyring.oldest.derive("issued key"), nonce.encode(), idempotency_key.encode())
            )

        def issue(table: "TenantTable") -> Json:
            request = digest_of(idempotency_key) if idempotency_key else None
            api_key, key = table.issue_key(name, KeyOrder(wanted, request, make))
            described = _described_key(key.settings())
            self._audit.event(
                "key_issued", tenant=name, key_id=key.id, expires=described["expires"], **by.in_audit(name)
            )
            return {**described, "key": api_key}

        return await self._write(name, issue)

    async def change_key(self, by: Operator, name: str, key_id: str, changes: Json) -> Json:
        self._require_writable(name)
        _require_key_id(key_id)

        def merge(old: IssuedKey) -> KeySettings:
            before = old.settings()
            settings = _merged(before.model_dump(mode="json", exclude={"digest"}, exclude_none=True), changes)
            # A role that was never set follows `user`, but a key must not gain rights by losing its person.
            if before.user and not settings.get("user"):
                settings.setdefault("role", before.role_in_force)
            return self._checked_key(by, name, settings, changes)

        def change(table: "TenantTable") -> Json:
            key = table.change_key(name, key_id, merge)
            # Only the names of the fields are logged, since one of the values may be a person's.
            self._audit.event(
                "key_changed", tenant=name, key_id=key_id, fields=_field_names(changes), **by.in_audit(name)
            )
            return _described_key(key.settings())

        return await self._write(name, change)

    def _checked_key(self, by: Operator, name: str, settings: Json, sent: Json) -> KeySettings:
        """Only what was sent is held against the clock and the policy."""
        key, snapshot = validated(KeySettings, settings), self._policy.current
        if "expires" in sent and key.expires and not time.time() < key.expires.timestamp() < YEAR_9999:
            raise invalid("expires", "must be in the future, and before the year 9999")
        if len(key.models or ()) > MAX_KEY_MODELS or any(len(model) > 256 for model in key.models or ()):
            raise invalid("models", f"may have {MAX_KEY_MODELS} patterns, of up to 256 characters each")
        tenant = snapshot.directory.find(name, keep=False)
        shown = _models_shown(by, sent, key.models)
        advice = why_key_unpriced(snapshot.policy, name, tenant.models if tenant else (), key, shown)
        if advice and sent.keys() & {"limit_policy", "models"}:
            raise invalid("limit_policy.cost_per_month", advice)
        return key

    async def revoke_key(self, by: Operator, name: str | None, key_id: str) -> Json:
        """Without a name, the key may be that of any tenant of the database whose keys the operator may revoke."""
        registry = self._registry if name is None else self._require_writable(name)
        if registry is None:
            raise needs_database()
        _require_key_id(key_id)

        def revoke(table: "TenantTable") -> Json:
            owner = table.revoke_key(name, key_id, partial(may, by, "DELETE /tenants/{id}/keys/{key_id}"))
            self._audit.event("key_revoked", tenant=owner, key_id=key_id, **by.in_audit(owner))
            return {"id": key_id, "tenant": owner, "revoked": True}

        return await registry.write(revoke)

    async def _save(
        self, by: Operator, name: str, change: Callable[[Json | None], Json], sent: Json
    ) -> tuple[Json, bool]:
        def save(table: "TenantTable") -> tuple[Json, bool]:
            registration, is_new = table.save(name, change)
            tenant = self._policy.current.directory.tenant_from(registration)
            # Only the names of the fields are logged, since one of the values may be a system prompt.
            state = {"plan": tenant.plan, "disabled": tenant.disabled, "fields": _field_names(sent)}
            self._audit.event(
                "tenant_created" if is_new else "tenant_changed", tenant=name, **state, **by.in_audit(name)
            )
            return self.described(tenant), is_new

        return await self._write(name, save)

    async def _write(self, name: str, work: Callable[["TenantTable"], Result]) -> Result:
        """A write first reads what this process has missed. It must not then act on another holder of the name."""
        registrations = self._policy.current.directory.roster.registrations
        meant = registrations.get(name)

        def if_same_holder(table: "TenantTable") -> Result:
            if meant and (found := registrations.get(name)) and found.subject != meant.subject:
                raise RequestError(409, "tenant_replaced", "Another tenant has taken this name, so nothing was done.")
            return work(table)

        return await self._require_writable(name).write(if_same_holder)

    def _require_writable(self, name: str) -> "Registry":
        if self._registry is None:
            raise needs_database()
        snapshot = self._policy.current
        if name in snapshot.policy.tenants and name not in snapshot.directory.roster.registrations:
            message = f"This tenant is from the file {self._policy.tenant_files.get(name)}. Change it there."
            raise RequestError(409, "tenant_read_only", message)
        checked_name(name)
        return self._registry

    def _check(self, by: Operator, settings: Json, sent: Json) -> None:
        """Only what was sent is held against the policy, so that a tenant whose plan is gone can still be suspended."""
        checked, snapshot = validated(TenantSettings, settings), self._policy.current
        if settings.get("models", ()) is None:
            raise invalid("models", "cannot be null; leave it out for the plan's, or send [] for none")
        if "plan" in sent and (advice := why_no_plan(snapshot.policy, checked.plan)):
            raise invalid("plan", advice)
        if "sanitize_policy" in sent:
            for index, advice in faulty_disabled_rules(snapshot.policy, checked.sanitize_policy):
                raise invalid(f"sanitize_policy.disabled_rules[{index}]", advice)
        if "cache_policy" in sent and checked.cache_policy.semantic and not snapshot.semantic:
            raise invalid("cache_policy.semantic", "needs its models loaded; turn it on in one of the policy's plans")
        alone = snapshot.policy.with_only("", checked)
        has_budget = sent.keys() & {"plan", "models", "limit_policy"} and alone.limit_policy_of("").cost_per_month
        shown = _models_shown(by, sent, checked.models)
        if has_budget and (advice := why_unpriced(snapshot.policy, "", alone.models_of(""), shown=shown)):
            raise invalid("limit_policy.cost_per_month", advice)


def checked_name(name: str) -> str:
    return checked_value("id", _TENANT_NAME, name)


def _bound_to(by: Operator, idempotency_key: str) -> str:
    """A repeat returns the secret key, so it must come from the same operator. No header holds a line break."""
    if by.person:
        return f"person {by.person.id!r}\n{idempotency_key}"
    return idempotency_key if ADMIN in by.entries else f"operator {by.strongest()!r}\n{idempotency_key}"


def _models_shown(by: Operator, sent: Json, models: Sequence[str] | None) -> Sequence[str] | None:
    """A model's name may tell of another team, so a confined operator reads only those that they sent."""
    if not by.is_confined:
        return None
    return models if models and "models" in sent else ()


def _require_key_id(key_id: str) -> None:
    if not re.fullmatch(r"[0-9a-f]{12}", key_id):
        raise invalid("key_id", "must be a key's id, of 12 hex digits")


def _merged(old: object, changes: Json, depth: int = 0) -> Json:
    """A JSON merge patch: null removes a setting. A misspelt name stays, to be refused."""
    merged = dict(old) if isinstance(old, dict) else {}
    for name, value in changes.items():
        if value is None and name in _SETTING_NAMES:
            merged.pop(name, None)
        else:
            merged[name] = (
                _merged(merged.get(name), value, depth + 1) if isinstance(value, dict) and depth < 2 else value
            )
    return merged


def _field_names(sent: Json) -> list[str]:
    return [
        f"{name}.{field}" if field else name
        for name, value in sent.items()
        for field in (value if isinstance(value, dict) and value else [""])
    ]


def _described_key(key: ApiKey) -> Json:
    return {"id": key.id, **key.described()}
