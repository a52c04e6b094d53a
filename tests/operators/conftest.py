import pytest

from kvfence.auth.keys import digest_of
from tests.support.admin import sign_up
from tests.support.gateway import ADMIN_KEY, key_of

RIGHTS = {
    "viewer": {"role": "viewer"},
    "manager": {"role": "manager"},
    "platform": {"role": "admin"},
    "team-viewer": {"role": "viewer", "tenants": ["search-*"]},
    "team-manager": {"role": "manager", "tenants": ["search-*"]},
}


@pytest.fixture
def staffed(start, tmp_path):
    """Starts a gateway with an operator of each kind, whose key is `key_of` its name and whose group is its name."""

    async def staffed(policy=None, **settings):
        operators = {name: {**one, "keys": [digest_of(key_of(name))], "groups": [name]} for name, one in RIGHTS.items()}
        settings = {"admin_key": ADMIN_KEY, "database_url": f"sqlite:///{tmp_path}/kvfence.db", **settings}
        gateway = await start({"operators": operators, **(policy or {})}, **settings)
        gateway.keys = {name: await sign_up(gateway, name) for name in ("search-web", "payroll")}
        return gateway

    return staffed
