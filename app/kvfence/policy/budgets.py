"""Finds the budgets that could not be kept, because a model that they cover has no price."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

from kvfence.policy.document import KeyPath
from kvfence.policy.models import KeySettings, Policy, TenantSettings
from kvfence.policy.values import matches_any

Patterns = Sequence[str]


def why_unpriced(policy: Policy, tenant: str, *allowed: Patterns, shown: Collection[str] | None = None) -> str | None:
    """A model must match each of `allowed`. One that only an engine names is refused when it is asked for.

    With `shown`, the advice names no model but those.
    """
    if not policy.prices:
        return "needs prices to count by; add `prices` to the policy"
    upstreams = [one for one in policy.upstreams.values() if one.dedicated_to in (None, tenant)]
    aliases = {alias: model for upstream in upstreams for alias, model in upstream.aliases.items()}
    named = {name for names in (aliases, *allowed, *(one.models for one in upstreams)) for name in names}
    for name in sorted(name for name in named if not set(name) & set("*?[")):
        if all(matches_any(name, one) for one in allowed) and not policy.price_of(name, aliases.get(name, name)):
            what = f"the model {name}, which" if shown is None or name in shown else "a model that"
            return f"covers {what} has no price; add it under `prices`, or leave it out of `models`"
    return None


def why_key_unpriced(
    policy: Policy, tenant: str, models: Patterns, key: KeySettings, shown: Collection[str] | None = None
) -> str | None:
    if not key.limit_policy.cost_per_month:
        return None
    return why_unpriced(policy, tenant, models, models if key.models is None else key.models, shown=shown)


def unpriced_budgets(policy: Policy) -> Iterator[tuple[KeyPath, str]]:
    """Yields where each such budget is set, and what is wrong."""
    owners = {upstream.dedicated_to for upstream in policy.upstreams.values()}
    why = cache(lambda tenant, models: why_unpriced(policy, tenant, models))
    default = policy.limit_policy_of("default")
    if default.cost_per_month and not policy.prices:
        yield ("limit_policy", "default", "cost_per_month"), str(why("", ()))
    for name, plan in policy.plans.items():
        alone = policy.with_only("", TenantSettings(plan=name))
        if alone.limit_policy_of("").cost_per_month and (advice := why("", plan.models)):
            yield _place_of_budget(alone, ""), advice
    for name, account in policy.tenants.items():
        models = policy.models_of(name)
        if policy.limit_policy_of(name).cost_per_month and (advice := why(name if name in owners else "", models)):
            yield _place_of_budget(policy, name), advice
        for index, key in enumerate(account.keys):
            if advice := why_key_unpriced(policy, name, models, key):
                yield ("tenants", name, "keys", index, "limit_policy", "cost_per_month"), advice


def _place_of_budget(policy: Policy, tenant: str) -> KeyPath:
    places: dict[str, KeyPath] = {
        "default": ("limit_policy", "default"),
        "plan": ("plans", policy.tenants[tenant].plan or "", "limit_policy"),
        "tenant": ("limit_policy", tenant),
    }
    origins = [origin for origin, layer in policy.layers_of("limit_policy", tenant).items() if layer.cost_per_month]
    return *places[origins[-1]], "cost_per_month"
