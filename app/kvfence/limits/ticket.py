"""One request's standing with its tenant's limits, from its first claim to its settlement."""

import asyncio
from collections.abc import Mapping
from typing import Literal

from kvfence.errors import RequestError
from kvfence.store.claims import ANYONE, WINDOW_SECONDS, Admission, Claim, Ruling, Settlement
from kvfence.store.contract import Store
from kvfence.tenancy.scope import Scope

RENEW_SECONDS = 4
_REFUSALS = {
    Ruling.OVER_REQUESTS: ("requests_per_minute", "requests a minute"),
    Ruling.OVER_TOKENS: ("tokens_per_minute", "tokens a minute"),
    Ruling.OVER_CONCURRENCY: ("max_concurrency", "requests at once"),
}


class Ticket:
    def __init__(self, store: Store, scope: Scope, request_id: str) -> None:
        self.estimate = self._reserves = 0
        self.spent = 0
        """What it pays for. Until the engine has said, that is what it reserved."""
        self.refused = False
        """The gateway turned it away after all, so it costs nothing."""
        self.waited = 0.0
        """Seconds, for an identical request."""
        self.admission: Admission | None = None
        self._store = store
        self._scope = scope
        self._id = request_id
        self._claim: Claim | None = None
        self._counted_at = 0
        self._is_unanswered = self._settled = False
        self._renewal: asyncio.TimerHandle | asyncio.Task[None] | None = None

    @property
    def is_reserved(self) -> bool:
        return self.admission is not None and self.admission.ruling is Ruling.RESERVED

    @property
    def is_at_request_limit(self) -> bool:
        limit = self._scope.limits.requests_per_minute
        return bool(limit and self.admission and self.admission.requests_used >= limit)

    def price(self, prompt_tokens: int, answer_tokens: int) -> None:
        self.estimate = prompt_tokens + answer_tokens
        # A generous max_tokens should not make a request impossible, so it reserves no more than the limit.
        self.spent = self._reserves = max(prompt_tokens, min(self.estimate, self._scope.limits.tokens_per_minute or 0))

    def spend(self, prompt_tokens: int | None, completion_tokens: int | None, estimated: bool) -> None:
        """A request that ends before the engine has counted pays no less than it reserved."""
        self.spent = max((prompt_tokens or 0) + (completion_tokens or 0), self._reserves if estimated else 0)

    def claim(self, reserve: Literal["never", "on_miss", "always"], lease: str, may_wait: bool) -> Claim:
        """A waiter waits for the first holder only, so that a failure is not followed by a queue of single tries."""
        waits_for = ((self.admission and self.admission.holder) or ANYONE) if may_wait else ""
        self._is_unanswered = True
        self._claim = Claim(self._id, self.admission is None, reserve, self._reserves, lease, waits_for)
        return self._claim

    def take(self, admission: Admission) -> None:
        """Raises the 429 if it is a refusal."""
        is_first, self.admission = self.admission is None, admission
        self._is_unanswered = False
        if admission.ruling in _REFUSALS:
            self.refused = True
            raise self._refusal(admission)
        if is_first and self._scope.limits.requests_per_minute:
            self._counted_at = admission.second
        if self.is_reserved:
            self._renew_later()

    def settlement(self) -> Settlement | None:
        """Once, and only if there is anything to settle."""
        claim, admission, limits = self._claim, self.admission, self._scope.limits
        if self._settled or claim is None:
            return None
        self._settled = True
        if self._renewal:
            self._renewal.cancel()
        refund_from = self._counted_at if self.refused else 0
        # One that was cut off while it waited for the store may have been granted all the same.
        may_hold = self._is_unanswered or self.is_reserved
        if not refund_from and not (may_hold and (claim.lease or limits.tokens_per_minute or limits.max_concurrency)):
            return None
        if admission is None:
            return Settlement(self._id, claim.lease)
        tokens = (0 if self.refused else self.spent) - self._reserves if self.is_reserved else 0
        return Settlement(self._id, claim.lease, tokens, admission.second, refund_from, admission.local)

    def headers(self) -> Mapping[str, str]:
        limits, admission, headers = self._scope.limits, self.admission, {}
        if admission is None:
            return {}
        for kind, limit, used in (
            ("requests", limits.requests_per_minute, admission.requests_used),
            ("tokens", limits.tokens_per_minute, admission.tokens_used),
        ):
            if limit:
                reset = admission.retry_seconds if admission.ruling == kind else WINDOW_SECONDS * (used > 0)
                headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(limit - used, 0))
                headers[f"x-ratelimit-reset-{kind}"] = f"{reset}s"
        return headers

    def _refusal(self, admission: Admission) -> RequestError:
        field, unit = _REFUSALS[admission.ruling]
        limit, headers = getattr(self._scope.limits, field), {"retry-after": str(admission.retry_seconds)}
        advice = f"Try again in {admission.retry_seconds} s."
        if admission.ruling is Ruling.OVER_TOKENS and self._reserves > limit:
            advice, headers["x-should-retry"] = f"This prompt alone has about {self._reserves}. Shorten it.", "false"
        message = f"This tenant's limit is {limit} {unit} ({field}). {advice}"
        return RequestError(429, "rate_limit_exceeded", message, headers={**self.headers(), **headers})

    def _renew_later(self) -> None:
        self._renewal = asyncio.get_running_loop().call_later(RENEW_SECONDS, self._start_renewing)

    def _start_renewing(self) -> None:
        self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        if self._claim and (self._claim.lease or self._scope.limits.max_concurrency):
            await self._store.renew(self._scope, self._claim)
            self._renew_later()
