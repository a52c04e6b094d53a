"""What the cache did with a request, and why, in the words of the `Cache-Status` header and the audit record."""

from enum import StrEnum


class Outcome(StrEnum):
    HIT = "hit"
    MISS = "miss"
    REQUEST = "request"
    """The request's own `Cache-Control` ruled out a stored answer."""
    BYPASS = "bypass"


class Reason(StrEnum):
    # Why it was a hit, though the request was new.
    SEMANTIC = "semantic"
    COLLAPSED = "collapsed"
    # Why the cache was bypassed.
    DISABLED = "disabled"
    SAMPLED = "sampled"
    NO_USER = "no_user"
    REMOTE_MEDIA = "remote_media"
    FINDINGS = "findings"
    # Why a lookup missed.
    PARTIAL = "partial"
    BROKEN_SEAL = "broken_seal"
    STORE_UNAVAILABLE = "store_unavailable"
    # Why an answer was not kept.
    NO_STORE = "no_store"
    INCOMPLETE = "incomplete"
    EMPTY = "empty"
    UNJOINED = "unjoined"
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    UNSAFE_ANSWER = "unsafe_answer"
    NOT_WRITTEN = "not_written"


def cache_status(outcome: Outcome, reason: Reason | None) -> str:
    if reason is Reason.COLLAPSED:
        return "kvfence; fwd=miss; collapsed"
    if outcome is Outcome.HIT:
        return "kvfence; hit; detail=semantic" if reason is Reason.SEMANTIC else "kvfence; hit"
    return f"kvfence; fwd=bypass; detail={reason}" if outcome is Outcome.BYPASS else f"kvfence; fwd={outcome}"
