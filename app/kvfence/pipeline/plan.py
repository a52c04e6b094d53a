"""The policy, compiled for one tenant and one model, and the synchronous work that it does on a request's body."""

import hashlib
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial

from msgspec import Struct

from kvfence.apis.base import CLIENT_SALTS, Api
from kvfence.apis.bodies import RawFields
from kvfence.apis.call import ApiCall, check_call, checked_field
from kvfence.apis.content import Json, RequestContent
from kvfence.apis.jsontext import dump
from kvfence.apis.slices import BodyMemory, SlicedBody, SliceMemory, SliceTable
from kvfence.auth.identity import Identity
from kvfence.auth.keys import framed
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.cache.lookup import CacheReason, why_bypass
from kvfence.policy.money import TokenPrice
from kvfence.policy.sanitizers import SanitizerFactory
from kvfence.sanitize.sanitizer import Sanitizer, SanitizerReport
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.media import require_allowed_hosts
from kvfence.upstream.routing import Upstream

MAX_PLANS = 64
"""For each tenant. Some engines answer to any model name."""
_TOKENIZING_COST = 8
"""A tokenizer reads remembered text again, so less of it may be prepared on the event loop."""


class Remarks(Struct):
    """What the checks have dropped and found. The client and the audit log are told even if a later check refuses."""

    dropped: Collection[str] = ()
    report: SanitizerReport | None = None


class IncomingRequest(Struct, frozen=True):
    identity: Identity
    api: Api
    headers: Mapping[str, str]
    fields: RawFields
    size: int
    table: SliceTable
    remarks: Remarks


class PreparedRequest(Struct, frozen=True):
    """A checked and sanitized request, with what the later steps need to know of it."""

    plan: "RequestPlan"
    call: ApiCall
    scope: Scope
    report: SanitizerReport
    bypass: CacheReason | None
    entry_ids: list[str]
    """There is one for each unit. They are empty strings if the request bypasses the cache."""
    prompt_tokens: int
    """This is an estimate."""
    answer_tokens: int
    """The answer is expected to have no more than this."""
    memory: BodyMemory

    @property
    def id_of(self) -> Callable[[bytes], str]:
        return self.plan.id_maker(self.scope, self.call.api)


class RequestPlan:
    """All that a tenant's requests for one model have in common. It lasts until discovery learns something new."""

    def __init__(
        self,
        scope: Scope,
        model: str,
        upstream: Upstream,
        discovery: EngineDiscovery,
        sanitizers: SanitizerFactory,
        price: TokenPrice | None = None,
    ) -> None:
        self.upstream = upstream
        self.discovery = discovery
        self.engine_model = upstream.policy.aliases.get(model, model)
        self.admits_adapter = scope.tenant.lists_models or scope.tenant.may_use(model, is_adapter=True)
        self.price = price
        self._scope = scope
        self._model = model
        self._alias = model if model in upstream.policy.aliases else None
        self._rules = rules = scope.tenant.sanitize_policy
        self._vocabulary = discovery.vocabulary(self.engine_model)
        self._weights = discovery.weights.key_of(self.engine_model)
        configured = sanitizers.sanitizer(rules, upstream.vocabulary)
        self.sanitizer: Sanitizer = sanitizers.sanitizer(rules, self._vocabulary) if self._vocabulary else configured
        # An edited request is never cached, so keys need not depend on what this gateway has learnt so far.
        self._key_prefix = framed(*upstream.identity, *self._weights, configured.fingerprint)
        checks = self.sanitizer.fingerprint, self.sanitizer.tokenizes, sorted(rules.extra_fields)
        self._slice_rules = hashlib.sha256(dump(checks)).digest()

    def is_current(self, discovery: EngineDiscovery) -> bool:
        return (
            discovery is self.discovery
            and discovery.vocabulary(self.engine_model) is self._vocabulary
            and discovery.weights.key_of(self.engine_model) == self._weights
        )

    def require_base_model(self, is_adapter: bool) -> None:
        if is_adapter and not self.admits_adapter:
            self._scope.tenant.require_model(self._model, is_adapter)

    def id_maker(self, scope: Scope, api: Api) -> Callable[[bytes], str]:
        return partial(scope.entry_id, self._key_prefix, api.route.encode())

    def prepare(self, incoming: IncomingRequest, most_work: float) -> PreparedRequest:
        """Does no I/O. Raises `TooMuchWorkError`, having done little, if over `most_work` bytes are new."""
        api, content = incoming.api, RequestContent(extra_fields=self._rules.extra_fields)
        sliced = SlicedBody(
            api, incoming.fields, most_work / _TOKENIZING_COST if self.sanitizer.tokenizes else most_work
        )
        sliced.body["model"] = self._model
        scope = self._scope_of(incoming, sliced.body, content)
        sliced.read_slices(self._slice_memory(scope, incoming.table))
        call = check_call(api, sliced.body, content, incoming.headers, incoming.size)
        call.alias = self._alias
        call.body["model"] = self.engine_model
        incoming.remarks.dropped = content.dropped
        require_allowed_hosts(content.media, self._rules.media_hosts)
        sliced.note_walk(content)
        incoming.remarks.report = report = self.sanitizer.clean(content)
        if self._rules.system_prompt and not report.blocked:
            call.pin(self._rules.system_prompt)
        sliced.splice(content, call.body, may_be_plain=not self.sanitizer.tokenizes)
        return self._keyed(call, scope, report, sliced.memory(content, incoming.size))

    def _scope_of(self, incoming: IncomingRequest, body: Json, content: RequestContent) -> Scope:
        api, identity = incoming.api, incoming.identity
        if body.keys().isdisjoint(api.naming) and not identity.user_issuer and not self._scope.is_unshared:
            return self._scope
        for name in api.naming:
            if body.get(name) is not None and name in api.body.fields:
                body[name] = checked_field(api, name, body[name], content)
        named = {name: body[name] for name in api.naming if body.get(name) is not None and name in api.body.fields}
        return identity.scope(api.end_users(named), tuple([named.get(name, "") for name in CLIENT_SALTS]))

    def _slice_memory(self, scope: Scope, table: SliceTable) -> SliceMemory | None:
        """Returns None for a scope whose requests must not be quicker for having been sent before."""
        if scope.is_unshared or not scope.policy.prefix_cache:
            return None
        return SliceMemory(scope.slice_key + self._slice_rules, table)

    def _keyed(self, call: ApiCall, scope: Scope, report: SanitizerReport, memory: BodyMemory) -> PreparedRequest:
        bypass = why_bypass(scope, bool(report.findings), call)
        ids = [""] * call.count_units() if bypass else list(map(self.id_maker(scope, call.api), call.keyed_units()))
        prompt_tokens = report.estimated_tokens + (estimate_tokens(call.added_text) if call.added_text else 0)
        if removed := sum(map(sys.getsizeof, report.substitutions.originals.values())):
            memory = BodyMemory(memory.until_sent + removed, memory.once_sent + removed)
        answer_tokens = call.api.answer_tokens(call.body)
        return PreparedRequest(self, call, scope, report, bypass, ids, prompt_tokens, answer_tokens, memory)


class TenantPlans:
    """One tenant's plans under one version of the policy."""

    def __init__(self, tenant: Tenant) -> None:
        self.scope = Scope(tenant, client_salts=("",) * len(CLIENT_SALTS))
        """The scope of a request that names no user and no salt."""
        self.by_model: dict[str, RequestPlan] = {}

    def add(self, model: str, plan: RequestPlan) -> RequestPlan:
        if len(self.by_model) >= MAX_PLANS:
            self.by_model.clear()
        self.by_model[model] = plan
        return plan
