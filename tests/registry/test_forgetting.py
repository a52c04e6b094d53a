"""A tenant that has gone leaves nothing in the metrics or in memory."""

import asyncio
import gc

import pytest

from kvfence.admin import reports
from kvfence.auth.registration import Registration
from kvfence.auth.tenant import Tenant
from kvfence.cache import retention
from tests.support.admin import sign_up
from tests.support.gateway import chat, eventually


@pytest.fixture(autouse=True)
def _forgetful(monkeypatch):
    for module, name in [(retention, "RETIRE_SECONDS"), (retention, "RESTORE_SECONDS"), (reports, "PUBLISH_SECONDS")]:
        monkeypatch.setattr(module, name, 0.05)


def holders_of(texts):
    """Returns the tables of this process that have one of these as a key, or in one."""
    gc.collect()
    tables = {
        id(one): one for held in gc.get_objects() for one in (held, *gc.get_referents(held)) if isinstance(one, dict)
    }
    return [
        table
        for table in tables.values()
        if any(
            part in texts
            for key in list(table)
            for part in (key if type(key) is tuple else (key,))
            if type(part) is str
        )
    ]


async def test_only_the_withdrawal_is_remembered(site, sqlite_url, either_store):
    names, limits = [f"gone-{number}" for number in range(4)], {"tokens_per_month": 999}
    async with site.gateway(["b", "gone-from-file"], limits, database_url=sqlite_url, **either_store) as gateway:
        for name in names:
            await gateway.post(headers=await sign_up(gateway, name, sanitize_policy={"system_prompt": name}))
        for name in ("gone-from-file", "b"):
            await gateway.post(tenant=name)
        *gone, listed = map(gateway.app.policy.current.directory.find, [*names, "gone-from-file"])
        texts = {
            *names,
            listed.id,
            listed.keys.namespace,
            *(text for one in gone for text in (one.subject, one.keys.namespace)),
        }
        assert holders_of(texts)
        assert "gone-" in (await gateway.admin("GET", "/metrics")).text
        del gone, listed, gateway.policy["tenants"]["gone-from-file"]
        for path in ["gone-from-file/cache", *names]:
            await gateway.admin("DELETE", f"/tenants/{path}")
        await gateway.reload()
        gateway.clock.skipped += 86_400  # An erase is kept for as long as a rollback of the store could matter.

        async def is_forgotten():
            await asyncio.sleep(0.2)
            is_listed = any(type(next(iter(table.values()))) is not Registration for table in holders_of(texts))
            # Each of two loops of upkeep still has its last tenant in a variable.
            return not is_listed and sum(type(one) is Tenant and one.id in names for one in gc.get_objects()) <= 2

        await eventually(is_forgotten)
        metrics = (await gateway.admin("GET", "/metrics")).text
        assert ("gone-" in metrics, 'tenant="b"' in metrics) == (False, True)


async def test_a_request_that_outlasts_its_tenant_leaves_no_series(site, sqlite_url, monkeypatch):
    async with site.gateway(database_url=sqlite_url) as gateway:
        records, report = [], gateway.app._reporter.request
        monkeypatch.setattr(gateway.app._reporter, "request", records.append)
        await gateway.post(chat(), headers=await sign_up(gateway, "acme"))
        await gateway.admin("DELETE", "/tenants/acme")
        gateway.clock.skipped += 86_400
        await eventually(lambda: not gateway.app._roster.erasures.times_by_subject())
        report(records[0])
        assert b"acme" in gateway.app._reporter.metrics.render()
        await eventually(lambda: b"acme" not in gateway.app._reporter.metrics.render())
