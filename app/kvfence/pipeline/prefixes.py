"""Prepares the public prefixes as a tenant's requests are prepared, and hands each replica those of its models."""

import asyncio
import hashlib
import math
import secrets
from collections.abc import Callable, Iterator, Sequence

from kvfence.apis.bodies import split_body
from kvfence.apis.jsontext import dump, load
from kvfence.apis.registry import APIS
from kvfence.auth.identity import Identity
from kvfence.auth.keys import Keyring, framed
from kvfence.auth.tenant import Tenant
from kvfence.errors import RequestError
from kvfence.pipeline.intake import require_acceptable
from kvfence.pipeline.plan import IncomingRequest, Remarks, RequestPlan, TenantPlans
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.models import Policy
from kvfence.policy.values import matches_any
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.public.prefix import PreparedPrefix

PLAN_SECONDS = 0.5
MAX_PREFIXES_ON_AN_ENGINE = 256
_TOO_MANY = f"an engine holds at most {MAX_PREFIXES_ON_AN_ENGINE} prefixes, counting each model's apart"


def prepare_prefixes(snapshot: PolicySnapshot, discovery: EngineDiscovery) -> list[PreparedPrefix]:
    """Returns one upstream's prefixes, in the order of their names. It does no I/O."""
    prepared: list[PreparedPrefix] = []
    for name, model in _served(snapshot.policy, discovery):
        prefix = PreparedPrefix(name, APIS[snapshot.policy.public_prefixes[name].route], model, refusal=_TOO_MANY)
        try:
            prepared.append(
                _prepared(prefix, snapshot, discovery) if len(prepared) < MAX_PREFIXES_ON_AN_ENGINE else prefix
            )
        except RequestError as error:
            prepared.append(PreparedPrefix(name, prefix.api, model, refusal=error.message.removesuffix(".")))
    return prepared


def _served(policy: Policy, discovery: EngineDiscovery) -> Iterator[tuple[str, str]]:
    """Yields each entry's name, with the engine's name for each model that it matches."""
    models, aliases = discovery.models, discovery.upstream.policy.aliases
    for name, entry in sorted(policy.public_prefixes.items()):
        patterns = entry.models or [entry.body["model"]]
        matched = {aliases.get(one, one) for one in (*aliases, *models) if matches_any(one, patterns)}
        yield from ((name, model) for model in sorted(matched.intersection(models)))


def _prepared(prefix: PreparedPrefix, snapshot: PolicySnapshot, discovery: EngineDiscovery) -> PreparedPrefix:
    """A stand-in tenant lends its rules. Its keys are thrown away."""
    entry, api = snapshot.policy.public_prefixes[prefix.name], prefix.api
    rules = Policy(sanitize_policy={"default": snapshot.policy.rules_for(entry)})
    tenant, raw = Tenant("", rules, Keyring(secrets.token_hex())), dump(entry.body)
    plan = RequestPlan(TenantPlans(tenant).scope, prefix.model, discovery.upstream, discovery, snapshot.sanitizers)
    incoming = IncomingRequest(Identity(tenant, ""), api, {}, split_body(raw), len(raw), {}, Remarks())
    require_acceptable(request := plan.prepare(incoming, math.inf))
    payload = dump({**request.call.body, "model": prefix.model})
    digest = hashlib.sha256(framed(api.route.encode(), payload)).hexdigest()
    return PreparedPrefix(prefix.name, api, prefix.model, digest, load(payload), request.call.headers)


class PrefixPlanner:
    def __init__(self, current: Callable[[], PolicySnapshot], pool: UpstreamPool) -> None:
        self._current, self._pool = current, pool
        self._prepared: dict[str, tuple[object, Sequence[PreparedPrefix]]] = {}

    async def run(self) -> None:
        while True:
            upstreams = list(self._pool.by_upstream.values())
            for replicas in upstreams:
                prefixes = await self._prefixes_of(replicas.discovery)
                for replica in replicas.by_url.values():
                    if prefixes is not None and (replica.heartbeat.has_listed or not prefixes):
                        replica.publisher.want([one for one in prefixes if one.model in replica.heartbeat.models])
            for name in self._prepared.keys() - {replicas.upstream.name for replicas in upstreams}:
                del self._prepared[name]
            await asyncio.sleep(PLAN_SECONDS)

    async def _prefixes_of(self, discovery: EngineDiscovery) -> Sequence[PreparedPrefix] | None:
        """Returns None until discovery has learnt what the preparation depends on."""
        snapshot, name = self._current(), discovery.upstream.name
        if discovery.upstream.engine.paid or not snapshot.policy.public_prefixes:
            return ()
        if not (discovery.is_ready and discovery.models):
            return None
        learnt = (
            {model: discovery.vocabulary(model) for model in discovery.models},
            list(map(discovery.describes, APIS)),
        )
        basis = snapshot.fingerprint, discovery, learnt
        if name not in self._prepared or self._prepared[name][0] != basis:
            self._prepared[name] = basis, await asyncio.to_thread(prepare_prefixes, snapshot, discovery)
        return self._prepared[name][1]
