"""The state of one gRPC call, from authentication to its audit record."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from grpc import StatusCode
from msgspec.structs import replace

from kvfence.apis.base import Usage
from kvfence.auth.directory import credential_in
from kvfence.auth.identity import Identity
from kvfence.errors import RequestError, StoreUnavailableError
from kvfence.grpc.current import CurrentTenant, salt_of
from kvfence.grpc.limiter import CallLimits
from kvfence.grpc.methods import Method, content_of, refs_at, string_refs
from kvfence.grpc.restored_messages import ReplyRestorer
from kvfence.grpc.service import Service
from kvfence.pipeline.results import StepResults, add_caller
from kvfence.policy.models import Policy
from kvfence.policy.money import FREE, TokenPrice
from kvfence.sanitize.sanitizer import Sanitizer
from kvfence.sanitize.substitutions import Substitutions
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.telemetry.audit import MAX_CLIENT_ID_CHARS, MAX_FINDINGS, AuditRecord
from kvfence.telemetry.tally import tally_of

if TYPE_CHECKING:
    from kvfence.registry.ledger import Ledger

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    429: StatusCode.RESOURCE_EXHAUSTED,
}
_HTTP_STATUSES = {
    **dict.fromkeys(["INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"], 400),
    **dict.fromkeys(["ALREADY_EXISTS", "ABORTED"], 409),
    "OK": 200,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_DEADLINE_SLACK_SECONDS = 0.05

Limit = Callable[[], Future[None] | None]


class RpcCall:
    identity: Identity

    def __init__(self, service: Service, details: Any, handler: Any) -> None:
        self.snapshot = service.snapshot.current
        self.method = service.methods.get(details.method, Method())
        metadata = {key: value for key, value in details.invocation_metadata or () if isinstance(value, str)}
        self.credential = credential_in(metadata)
        self.record = AuditRecord(route=details.method, policy=self.snapshot.policy.fingerprint)
        self.record.client_request_id = metadata.get("x-request-id", "")[:MAX_CLIENT_ID_CHARS] or None
        self.results = StepResults()
        self.code: StatusCode | None = None
        """Set when the interceptor itself ends the call."""
        self._service = service
        self._limits: CallLimits | None = None
        self._message_tokens = self._prompt_tokens = 0
        self._is_billed = self._is_metered = self._counts_tokens = self._has_run = False
        self._has_system_text = False
        self._reply_tokens = self._reply_tokens_paid = 0
        self._substitutions = Substitutions(service.vocabulary.broken)
        self.replies = ReplyRestorer(self._substitutions, handler.response_streaming, handler.request_streaming)

    @property
    def sanitizer(self) -> Sanitizer:
        return self.snapshot.sanitizers.sanitizer(self.identity.tenant.sanitize_policy, self._service.vocabulary)

    def admit(self, identity: Identity) -> CurrentTenant:
        self.identity, record = identity, self.record
        add_caller(record, identity)
        identity.require_active(time.time())
        if identity.accounts:
            self._limits = CallLimits(self._service.limiter.store, identity, record.request_id)
        # A call that bears an assertion is a part of a request that its first hop bills.
        self._is_billed = not (identity.token and identity.token.assertion)
        self._is_metered = bool(self.method.text) and any(account.counts_tokens for account in identity.accounts)
        self._counts_tokens = self._is_metered or bool(self.method.text and self._is_billed and self._service.ledger)
        first_hops_id = identity.token and identity.token.request_id
        record.client_request_id = first_hops_id or record.client_request_id
        return CurrentTenant(identity, first_hops_id or record.request_id, self._service.signer)

    def check(self, message: Any, is_first: bool = True) -> None:
        """Applies the model allow list and the sanitizer."""
        if self.method.model:
            model = next(refs_at(message, self.method.model)).read()
            # A stream commonly names its model only once.
            if model or is_first:
                self._require_one_model(model[:256])
                self.record.model = model[:256]
                self.identity.tenant.require_model(model)
                self.identity.require_key_allows(model)
        if self.method.text:
            content = content_of(message, self.method)
            # A stream commonly sends its system text only once.
            content.has_system_text = self._has_system_text = content.has_system_text or self._has_system_text
            report = self.sanitizer.clean(content, self._substitutions)
            self.record.findings = [*self.record.findings, *report.findings][:MAX_FINDINGS]
            report.require_unblocked()
            self._message_tokens = report.estimated_tokens
            self._prompt_tokens += report.estimated_tokens

    def _require_one_model(self, model: str) -> None:
        """A call has one bill, so a stream that ended on a cheap model would pay its price for all."""
        if self.record.model in (None, model) or not (self.method.text and self._is_billed):
            return
        if self.snapshot.policy.prices or self._service.snapshot.current.policy.prices:
            message = "A stream is billed at one model's price, so it cannot change its model. Start another stream."
            raise RequestError(400, "model_changed", message, "model")

    def limit(self, reserve: Literal["never", "always"] = "always") -> Future[None] | None:
        """Applies the limits to the call. Returns a future that raises any refusal, or None if there are no limits."""
        if self._limits is None:
            return None
        return self._service.limiter.submit(
            self._limits.admit(self._message_tokens, reserve, self._price(self.snapshot.policy))
        )

    def limit_message(self) -> Future[None] | None:
        """Applies the limits on tokens to the message of a client's stream that was just checked."""
        if not (self._limits and self._is_metered):
            return None
        tokens = self._message_tokens, self._take_reply_tokens()
        return self._service.limiter.submit(self._limits.charge(*tokens, self._final_price()))

    def outgoing(self, reply: Any) -> list[Any]:
        """Counts a reply's tokens, and returns the replies that can go out now."""
        if self._counts_tokens:
            self._reply_tokens += estimate_tokens([ref.read() for ref in string_refs(reply)])
        return self.replies.take(reply)

    def _price(self, policy: Policy) -> TokenPrice | None:
        """A stream has no model until its first message."""
        awaits_model = self.method.model and self.record.model is None
        if awaits_model or not (self.method.text and self._is_billed):
            return FREE
        return policy.price_of(self.record.model or "")

    def _final_price(self) -> TokenPrice | None:
        return self._price(self._service.snapshot.current.policy) or self._price(self.snapshot.policy)

    def _bill(self, ledger: "Ledger") -> None:
        """The service's counts are not known, so the ledger has the estimates that the limits have."""
        prompt_tokens = self._limits.granted_tokens if self._limits and self._is_metered else self._prompt_tokens
        is_hit, price = self.record.cache == "hit", self._final_price()
        if not (is_hit or (self._has_run and prompt_tokens is not None)):
            return
        usage = Usage(self._message_tokens if is_hit else prompt_tokens, self._reply_tokens)
        cost = None if price is None else 0 if is_hit else price.cost_of(usage)
        billed = replace(
            self.record,
            cache=self.record.cache or "bypass",
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            measurements=replace(self.record.measurements, cost=cost),
        )
        ledger.add(tally_of([billed]))

    def _take_reply_tokens(self) -> int:
        """Returns the uncharged reply tokens. Only `outgoing` writes the total, since it may run on another thread."""
        paid, self._reply_tokens_paid = self._reply_tokens_paid, self._reply_tokens
        return self._reply_tokens_paid - paid

    def salt(self, message: Any) -> None:
        """Replaces the message's salt with one derived from the tenant's salt and the client's value.

        It is the last step before the handler gets a message, so from here on the call is billed.
        """
        self._has_run = True
        if self.method.salt:
            ref = next(refs_at(message, self.method.salt))
            ref.write(salt_of(self.identity, ref.read()))

    def refusal(self, error: RequestError, context: Any) -> tuple[StatusCode, str]:
        if error.status == 429:
            context.set_trailing_metadata(tuple(error.headers.items()))
        self.code, self.record.error = _CODES.get(error.status, StatusCode.UNAVAILABLE), error.code
        return self.code, error.message

    def end(self, context: Any, outcome: StatusCode) -> None:
        """`outcome` is the status if neither the interceptor nor the handler has set one."""
        if self._limits:
            with suppress(StoreUnavailableError):
                self._service.limiter.submit(self._limits.settle(self._take_reply_tokens(), self._final_price()))
        remaining = context.time_remaining()
        if outcome is StatusCode.CANCELLED and remaining is not None and remaining < _DEADLINE_SLACK_SECONDS:
            outcome = StatusCode.DEADLINE_EXCEEDED
        name = (self.code or code_set_on(context) or outcome).name
        self.record.grpc_status, self.record.status = name, _HTTP_STATUSES.get(name, 500)
        self.results.add_to(self.record)
        self._service.reporter.request(self.record)
        if self._service.ledger and self._is_billed:
            self._bill(self._service.ledger)

    def record_peer(self, context: Any) -> None:
        kind, _, address = context.peer().partition(":")
        host = address.rpartition(":")[0].removeprefix("%5B").removesuffix("%5D")
        self.record.client_address = host if kind in ("ipv4", "ipv6") else None


def code_set_on(context: Any) -> StatusCode | None:
    """Returns the status that the handler set, unless it is OK. A context may give an enum, a number or nothing."""
    code = context.code() if hasattr(context, "code") else None
    code = next((known for known in StatusCode if code in (known, known.value[0])), None)
    return None if code is StatusCode.OK else code
