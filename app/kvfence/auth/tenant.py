"""A tenant, with the parts of the policy that apply to it."""

from functools import cached_property

from kvfence.auth.keys import Keyring, TenantKeys
from kvfence.errors import RequestError
from kvfence.policy.models import Policy, TenantPolicy
from kvfence.policy.values import matches_any
from kvfence.resources.cpu import Offloader


class Tenant:
    def __init__(self, name: str, policy: Policy, keyring: Keyring) -> None:
        # A tenant that has left the policy has no rights, but still has keys, so that it can be erased.
        account = policy.tenants.get(name) or TenantPolicy(disabled=True, models=())
        self.id = name
        self.in_policy = name in policy.tenants
        self.disabled = account.disabled
        self.models = account.models
        self.lists_models = "models" in account.model_fields_set
        self.cache_policy = policy.cache_policy_of(name)
        self.sanitize_policy = policy.sanitize_policy_of(name)
        self.limit_policy = policy.limit_policy_of(name)
        self._keyring = keyring

    @cached_property
    def keys(self) -> TenantKeys:
        return self._keyring.keys_of(self.id)

    @cached_property
    def partition(self) -> str:
        """The id under which the vLLM plugin keeps this tenant's blocks."""
        return self._keyring.derive("engine partition", self.id)[:8].hex()

    @cached_property
    def offloader(self) -> Offloader:
        return Offloader()

    def may_use(self, model: str, is_adapter: bool = False) -> bool:
        """An adapter is one customer's fine-tune, so only a tenant with an explicit `models` list may use one."""
        return matches_any(model, self.models) and (self.lists_models or not is_adapter)

    def require_model(self, model: str, is_adapter: bool = False) -> None:
        if not self.may_use(model, is_adapter):
            message = "This tenant may not use that model. GET /v1/models lists those that it may."
            raise RequestError(403, "model_not_allowed", message, "model")
