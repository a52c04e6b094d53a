"""Watches each budget, and shows those that are running out in the metrics, the problems and the webhook."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kvfence.auth.accounts import BUDGETS, Account
from kvfence.auth.registration import split_subject
from kvfence.auth.tenant import Tenant
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.budgets import why_key_unpriced, why_unpriced
from kvfence.policy.money import amount_text
from kvfence.store.contract import Clock, Store
from kvfence.store.limits import month_of, next_month
from kvfence.telemetry.alerts import Alert
from kvfence.telemetry.reporter import Reporter

LOOK_SECONDS = 1
WARNING_PERCENT = 80


class Standing(NamedTuple):
    """How far one budget has been used."""

    tenant: str
    key_id: str
    budget: str
    used: int
    limit: int
    is_refusing: bool
    """A request must fit in what is left, so most budgets stop their clients a little short of the limit."""

    @property
    def is_spent(self) -> bool:
        return self.is_refusing or self.used >= self.limit

    @property
    def is_mostly_used(self) -> bool:
        return self.used * 100 >= self.limit * WARNING_PERCENT

    @property
    def is_low(self) -> bool:
        return self.is_spent or self.is_mostly_used

    @property
    def owner(self) -> str:
        return f"key {self.key_id} of {self.tenant}" if self.key_id else f"tenant {self.tenant}"

    @property
    def what(self) -> str:
        used, limit = map(amount_text if self.budget == "cost_per_month" else "{:,}".format, (self.used, self.limit))
        share = f"{self.used * 100 // self.limit}% of its {self.budget} ({used} of {limit})"
        refusal = "its misses are refused" if self.used >= self.limit else "its last miss did not fit"
        return f"The {self.owner} has used {share}" + (f", and {refusal}." if self.is_spent else ".")


class BudgetWatch:
    """It looks only at the tenants whose spending or settings have changed, and asks the store for no count."""

    def __init__(self, current: Callable[[], PolicySnapshot], store: Store, reporter: Reporter, clock: Clock) -> None:
        self._current, self._store, self._reporter, self._clock = current, store, reporter, clock
        self._spending = current().directory.roster.spending
        self._by_subject: dict[str, list[Standing]] = {}
        self.unpriced: dict[str, str] = {}
        """By subject, why a budget cannot be kept. A policy is held only against the tenants in its own files."""
        self._seen: tuple[object, str] = None, ""
        self._posted: set[str] = set()
        """This month's notices. A store that is not shared keeps none."""

    def running_low(self) -> list[Standing]:
        """Those that are spent come first."""
        low = [one for standings in self._by_subject.values() for one in standings if one.is_low]
        return sorted(low, key=lambda one: (not one.is_spent, one))

    def remedy(self) -> str:
        return f"Raise the limit, or wait until it resets at {next_month(self._clock()):%Y-%m-%dT%H:%M:%SZ}."

    def look_again(self, names: Iterable[str]) -> None:
        """Takes the names of the database's tenants that have changed."""
        changed = set(names)
        holders = filter(None, map(self._current().directory.roster.holder_of, changed))
        subjects = [subject for subject in self._by_subject if split_subject(subject)[0] in changed]
        subjects += [holder.subject for holder in holders if self._spending.knows(holder.subject)]
        self._spending.changed.update(dict.fromkeys(subjects))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            await self.look()

    async def look(self) -> None:
        changed, month = self._spending.changed, month_of(self._clock())
        if self._seen != (now := (self._current().fingerprint, month)):
            if self._seen[1] != month:
                self._posted.clear()
            self._seen = now
            changed.update(dict.fromkeys([*self._spending.subjects, *self._by_subject]))
        if not (subjects := list(changed)):
            return
        for subject in subjects:
            changed.pop(subject, None)
            await self._look_at(subject, month)
            await asyncio.sleep(0)
        every = [one for standings in self._by_subject.values() for one in standings]
        self._reporter.metrics.budget_used.replace({one[:3]: one.used / one.limit for one in every})
        self._reporter.metrics.budget_spent.replace({one[:3]: int(one.is_spent) for one in every})

    async def _look_at(self, subject: str, month: str) -> None:
        tenant = self._current().directory.find(split_subject(subject)[0], keep=False)
        self._by_subject.pop(subject, None)
        self.unpriced.pop(subject, None)
        if tenant and tenant.subject == subject and (standings := list(self._standings(tenant, month))):
            self._by_subject[subject] = standings
            if tenant.registration and (advice := next(filter(None, self._unpriced_in(tenant)), None)):
                self.unpriced[subject] = advice
            for one in standings:
                # One outsize request is refused by a budget that is hardly used. That must not use up the notice.
                if one.is_mostly_used:
                    await self._alert(tenant, one, month)

    def _unpriced_in(self, tenant: Tenant) -> Iterator[str | None]:
        policy = self._current().policy
        if tenant.limit_policy.cost_per_month:
            yield why_unpriced(policy, tenant.id, tenant.models)
        yield from (why_key_unpriced(policy, tenant.id, tenant.models, key) for key in tenant.api_keys())

    def _standings(self, tenant: Tenant, month: str) -> Iterator[Standing]:
        for account in self._accounts_of(tenant):
            whose = tenant.subject, account.key_id, month
            for measure, (limit, used) in enumerate(zip(account.budget, self._spending.known(*whose), strict=True)):
                if limit:
                    is_refusing = self._spending.is_refused(*whose, measure, limit)
                    yield Standing(tenant.id, account.key_id, BUDGETS[measure], used, limit, is_refusing)

    def _accounts_of(self, tenant: Tenant) -> Iterator[Account]:
        yield from tenant.accounts
        for digest in tenant.key_digests():
            if (rights := tenant.rights_of(digest)) and not (rights.expires and rights.expires <= self._clock()):
                yield from (account for account in rights.accounts if account.key_id)

    async def _alert(self, tenant: Tenant, standing: Standing, month: str) -> None:
        """The first process to post the notice sends the alert, so each stage is sent once a month."""
        if self._current().policy.alerts.webhook_url is None:
            return
        name = hashlib.sha256(repr((tenant.keys.namespace, month, _stage(standing))).encode()).hexdigest()[:32]
        if name in self._posted:
            return
        self._posted.add(name)
        if not await self._store.notice(f"budget-{name}", b"sent", 32 * 86_400, replace=False):
            kind = Alert.BUDGET_SPENT if standing.is_spent else Alert.BUDGET_LOW
            self._reporter.alerts.add(kind, tenant.id, [standing.what])


def _stage(standing: Standing) -> tuple[object, ...]:
    return standing.key_id, standing.budget, standing.limit, standing.is_spent, standing.used >= standing.limit
