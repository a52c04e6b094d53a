import asyncio
import secrets

import pytest
import structlog
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.auth.accounts import Account, Spend
from kvfence.auth.keys import Keyring
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.policy.models import LimitPolicy, Limits, Policy
from kvfence.store.limits import ANYONE, LEASE_SECONDS, LimitRequest, Settlement
from kvfence.store.memory import MemoryStore
from kvfence.store.redis import RedisStore
from tests.store.support import FakeClock, many, put


def limited(**limits):
    return Scope(Tenant("a", Policy(limit_policy={"a": LimitPolicy(**limits)}), Keyring(secrets.token_hex(32))))


async def ask(store, scope, name="r", ids=("id",), **request):
    return (
        await store.begin(
            scope,
            ids,
            LimitRequest(name, **{"accounts": scope.tenant.accounts, "counts": True, "reserve": "on_miss", **request}),
        )
    ).admission


async def test_the_window_slides_and_refusals_cost_nothing(store, clock):
    scope = limited(requests_per_minute=2)
    await ask(store, scope)
    clock.now += 20
    await ask(store, scope)
    for _ in range(3):
        refusal = await ask(store, scope)
        assert (refusal.decision, refusal.retry_seconds, refusal.used[0].requests) == ("requests", 40, 2)
    clock.now += 40
    assert [(await ask(store, scope)).decision for _ in range(2)] == ["reserved", "requests"]


async def test_a_slot_lapses_unless_it_is_renewed(store, clock):
    scope = limited(max_concurrency=1)
    await ask(store, scope, "holder")
    clock.now += LEASE_SECONDS - 1
    await store.renew(scope, LimitRequest("holder", False, "always", accounts=scope.tenant.accounts))
    clock.now += LEASE_SECONDS - 1
    assert (await ask(store, scope)).decision == "concurrency"
    clock.now += 2
    assert (await ask(store, scope)).decision == "reserved"


async def test_a_hold_on_the_month_lapses_unless_it_is_renewed_and_is_never_counted_as_used(store, clock):
    scope = limited(tokens_per_month=100)
    for name in ("renewed", "dead"):
        await ask(store, scope, name, hold=Spend(50))
    clock.now += LEASE_SECONDS - 1
    await store.renew(scope, LimitRequest("renewed", False, "always", accounts=scope.tenant.accounts))
    assert (await ask(store, scope)).decision == "month"
    clock.now += 2
    assert (await ask(store, scope, needs=Spend(51))).decision == "month"
    admission = await ask(store, scope, needs=Spend(50))
    assert (admission.decision, admission.used[0].month.tokens) == ("reserved", 0)


@pytest.mark.parametrize("missing", [None, "id0", "id299"])
async def test_a_large_batch_reserves_if_any_of_it_misses(store, missing):
    scope, entries = limited(), many(300)
    await put(store, scope, {name: value for name, value in entries.items() if name != missing})
    assert (await ask(store, scope, ids=list(entries))).decision == ("reserved" if missing else "counted")


async def test_a_refusal_by_one_account_counts_in_neither(store):
    scope = limited(requests_per_minute=3)
    both = (*scope.tenant.accounts, Account.of(Limits(requests_per_minute=1), "ab12"))
    admissions = [await ask(store, scope, accounts=both) for _ in range(3)]
    assert [(one.decision, one.refused_by) for one in admissions] == [("reserved", 0), *[("requests", 1)] * 2]
    assert [(await ask(store, scope)).decision for _ in range(3)] == ["reserved", "reserved", "requests"]


async def test_money_is_exact_where_a_double_is_not(store):
    scope, almost = limited(cost_per_month=10**9), 10**21 - 10**6 - 2
    for cost in (almost, 1, 1):
        await store.finish(scope, b"", {}, None, Settlement("r", used=Spend(0, cost), accounts=scope.tenant.accounts))
    admission = await ask(store, scope)
    assert (admission.decision, admission.used[0].month.cost) == ("reserved", almost + 2)
    await store.finish(scope, b"", {}, None, Settlement("r", used=Spend(0, 1), accounts=scope.tenant.accounts))
    assert (await ask(store, scope)).decision == "cost"
    assert (await ask(store, scope, needs=Spend(1, 0))).decision == "reserved"


def spends(most):
    return st.builds(Spend, st.integers(0, most), st.integers(0, most * 3).map(lambda thirds: thirds * 333_333))


TENANT = Account("", 4, 100, 2, Spend(150, 150 * 10**6))
KEYS = Account("a1", 2, 0, 1, Spend(0, 90 * 10**6)), Account("b2", 0, 70, 0, Spend(90, 0))
ACCOUNTS = st.sampled_from([(TENANT,), *((TENANT, key) for key in KEYS), KEYS[:1]])
LIMIT_REQUESTS = st.builds(
    LimitRequest,
    st.sampled_from("pqr"),
    st.booleans(),
    st.sampled_from(["never", "on_miss", "always"]),
    st.integers(0, 60),
    st.sampled_from(["", "x"]),
    st.sampled_from(["", ANYONE, "p"]),
    accounts=ACCOUNTS,
    needs=spends(60),
    hold=spends(90),
    floors=st.tuples(spends(60), spends(60)),
)
SETTLEMENTS = st.tuples(
    st.sampled_from("pqr"), st.sampled_from(["", "x"]), st.integers(-60, 60), st.booleans(), spends(20), ACCOUNTS
)


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(st.lists(LIMIT_REQUESTS | SETTLEMENTS | st.sampled_from([1, 7, 30, 59]), min_size=10, max_size=30))
def test_both_stores_rule_alike(redis_url, steps):
    async def rulings(make):
        clock, seen = FakeClock(), []
        scope = limited()
        store, began = make(clock), 0
        for step in steps:
            if isinstance(step, LimitRequest):
                seen.append((await store.begin(scope, ["id"], step)).admission)
                began = began or seen[-1].second
            elif isinstance(step, tuple):
                await store.finish(
                    scope, b"", {}, None, Settlement(*step[:3], began, began * step[3], False, *step[4:])
                )
            else:
                # Redis lets a lease lapse by its own clock, which a test cannot move.
                for name in "pqr":
                    await store.finish(scope, b"", {}, None, Settlement(name, "x"))
                clock.now += step
        await store.close()
        return seen

    in_redis = asyncio.run(rulings(lambda clock: RedisStore(redis_url, structlog.get_logger(), clock)))
    assert in_redis == asyncio.run(rulings(MemoryStore))
