"""A tenant, with the parts of the policy that apply to it."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Self

from kvfence.auth.accounts import Account
from kvfence.auth.keys import Keyring, TenantKeys
from kvfence.auth.registration import IssuedKey, Registration
from kvfence.auth.rights import KeyRights
from kvfence.auth.roster import Roster
from kvfence.errors import RequestError
from kvfence.policy.models import ApiKey, Policy, TenantPolicy, TenantSettings
from kvfence.policy.values import matches_any
from kvfence.resources.cpu import CpuShare


class Tenant:
    def __init__(
        self,
        name: str,
        policy: Policy,
        keyring: Keyring,
        roster: Roster | None = None,
        holder: Registration | None = None,
    ) -> None:
        self.holder = holder or Registration(name, "", in_files=True)
        registration = None if self.holder.in_files else self.holder
        if registration:
            policy = policy.with_only(name, TenantSettings.model_validate_json(registration.settings))
        # A tenant that has left the policy has no rights, but still has keys, so that it can be erased.
        account = policy.tenants.get(name) or TenantPolicy(disabled=True, models=())
        self.id, self.subject = name, self.holder.subject
        self.registration = registration
        """A tenant that has one is the database's. Any other is the files'."""
        self.disabled, self.plan = account.disabled, account.plan
        self.lacks_plan = account.plan is not None and account.plan not in policy.plans
        self._set_models(account, policy.models_of(name) if name in policy.tenants else ())
        self.cache_policy = policy.cache_policy_of(name)
        self.sanitize_policy = policy.sanitize_policy_of(name)
        self.limit_policy = policy.limit_policy_of(name)
        self.accounts: tuple[Account, ...] = (own,) if (own := Account.of(self.limit_policy)).is_limited else ()
        self._rights: dict[str, KeyRights] = {}
        """Each key's are compiled at its first use."""
        keys: Iterable[ApiKey | IssuedKey] = registration.keys if registration else account.keys
        self._api_keys = {key.digest: key for key in keys}
        self._keyring, self._roster = keyring, roster or Roster()
        self.spending = self._roster.spending
        self.erasures = self._roster.erasures.of(self.subject)

    def _set_models(self, account: TenantPolicy, models: tuple[str, ...]) -> None:
        self.lists_models = "models" in account.model_fields_set
        self.models = models
        # A plan is for many customers, so its bare `*` must not open one customer's adapter to the others.
        self._adapters = self.models if self.lists_models else tuple(one for one in self.models if one != "*")

    @cached_property
    def keys(self) -> TenantKeys:
        return self._keyring.keys_of(self.subject)

    @cached_property
    def partition(self) -> str:
        """The id under which the vLLM plugin keeps this tenant's blocks."""
        return self._keyring.oldest.derive("engine partition", self.subject)[:8].hex()

    @cached_property
    def cpu(self) -> CpuShare:
        return CpuShare()

    @cached_property
    def successor(self) -> Self | None:
        """While the secret is being rotated, this is the tenant as a gateway with only the new secret has it."""
        if self._keyring.previous is None:
            return None
        successor = copy.copy(self)
        successor._keyring = self._keyring.newest
        for derived in ("keys", "partition"):
            vars(successor).pop(derived, None)
        return successor

    def api_keys(self) -> list[ApiKey]:
        return [_settings_of(key) for _, key in sorted(self._api_keys.items())]

    def key_digests(self) -> Iterable[str]:
        return self._api_keys.keys()

    def rights_of(self, digest: str) -> KeyRights | None:
        if (rights := self._rights.get(digest)) is None and (key := self._api_keys.get(digest)):
            rights = self._rights[digest] = KeyRights.of(_settings_of(key), self.accounts)
        return rights

    def may_use(self, model: str, is_adapter: bool = False) -> bool:
        """An adapter is one customer's fine-tune, so only an explicit `models` list admits one."""
        return matches_any(model, self._adapters if is_adapter else self.models)

    def require_model(self, model: str, is_adapter: bool = False) -> None:
        if not self.may_use(model, is_adapter):
            message = "This tenant may not use that model. GET /v1/models lists those that it may."
            raise RequestError(403, "model_not_allowed", message, "model")


def _settings_of(key: ApiKey | IssuedKey) -> ApiKey:
    return key.settings() if isinstance(key, IssuedKey) else key
