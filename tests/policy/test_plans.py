import pytest

from kvfence.auth.keys import Keyring
from kvfence.auth.tenant import Tenant
from kvfence.errors import ConfigError
from kvfence.policy.loader import load_policy

POLICY = """
cache_policy: {default: {ttl_seconds: 1, max_entries: 1, eviction: lfu}, own: {ttl_seconds: 3}}
plans:
  pro: {models: ["*", tuned], cache_policy: {ttl_seconds: 2, max_entries: 2}}
  bare:
tenants: {own: {plan: pro, models: [m]}, planned: {plan: pro}, plain: {plan: bare}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text=POLICY):
        (tmp_path / "policy.yaml").write_text(text)
        policy = load_policy(tmp_path)
        return [Tenant(name, policy, Keyring("s")) for name in policy.tenants]

    return load


def test_a_plan_lies_between_the_default_and_the_tenant_field_by_field(load):
    caches = [tenant.cache_policy for tenant in load()]
    assert [(one.ttl_seconds, one.max_entries, one.eviction) for one in caches] == [
        (3, 2, "lfu"),
        (2, 2, "lfu"),
        (1, 1, "lfu"),
    ]


def test_a_plans_bare_wildcard_opens_no_adapter(load):
    asked = [("base", False), ("tuned", True), ("somebody-elses", True)]
    allowed = [[tenant.may_use(*model) for model in asked] for tenant in load()]
    assert allowed == [[False] * 3, [True, True, False], [True, False, False]]


@pytest.mark.parametrize(
    ("right", "wrong", "advice"),
    [
        ("plan: bare", "plan: bar", r"tenants.plain.plan is not under `plans`.*did you mean bare\?"),
        ("max_entries: 2", "max_entry: 2", r"plans.pro.cache_policy.max_entry .*did you mean max_entries\?"),
        (
            "bare:",
            "bare: {sanitize_policy: {disabled_rules: x}}",
            r"plans.bare.sanitize_policy.disabled_rules is not a rule",
        ),
    ],
)
def test_a_mistake_in_or_about_a_plan_is_named(load, right, wrong, advice):
    with pytest.raises(ConfigError, match=advice):
        load(POLICY.replace(right, wrong))
