"""Claims, rulings and shares as the scripts take and give them: one string each, since every argument has a cost."""

from kvfence.store.claims import Admission, Claim, Ruling, Settlement
from kvfence.store.shares import Share
from kvfence.tenancy.scope import Scope


def claim_text(scope: Scope, claim: Claim) -> str:
    limits = scope.limits
    terms = f"{limits.requests_per_minute or 0} {limits.tokens_per_minute or 0} {limits.max_concurrency or 0}"
    return f"{claim.id} {claim.counts:d} {claim.reserve} {claim.tokens} {claim.lease} {claim.waits_for} {terms}"


def admission_from(text: bytes) -> Admission:
    ruling, second, requests, tokens, retry, holder = text.decode().split(" ")
    return Admission(Ruling(ruling), int(second), int(requests), int(tokens), int(retry), holder)


def settlement_text(scope: Scope, done: Settlement) -> str:
    tokens = done.tokens if scope.limits.tokens_per_minute else 0
    return f"{done.id} {done.lease} {tokens} {done.reserved_at} {done.refund_from}"


def share_text(maxmemory: int, share: Share) -> str:
    return f"{maxmemory} {share.capacity} {share.even} {share.lending_limit}"
