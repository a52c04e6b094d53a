"""What each reason for a hit, a miss or a bypass means, and what would change it."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType

from kvfence.apis.content import Json
from kvfence.cache.lookup import CacheOutcome, CacheReason
from kvfence.telemetry.refusals import REFUSALS

ADVICE: Mapping[str, str] = MappingProxyType(
    {
        CacheOutcome.HIT: "The same request was stored.",
        CacheReason.SEMANTIC: "A question that means the same was stored.",
        CacheReason.COLLAPSED: "It waited for an identical request, and got that one's answer.",
        CacheOutcome.MISS: (
            "The request was new, or its answer had expired or been evicted. "
            "If requests do repeat, raise ttl_seconds, or the quota if there are evictions."
        ),
        CacheOutcome.REQUEST: "The client's Cache-Control ruled out a stored answer. Drop no-cache, or raise max-age.",
        CacheReason.SAMPLED: "The engine would not repeat this answer. Send temperature 0 or a seed, or set mode: all.",
        CacheReason.DISABLED: "The cache is off. Raise max_entries and max_bytes above 0.",
        CacheReason.NO_USER: "The scope is user, and the request named none. Send safety_identifier or user.",
        CacheReason.REMOTE_MEDIA: "What a URL points to can change. Send the media inline, as Base64.",
        CacheReason.FINDINGS: "A sanitizer rule matched. If it is a false alarm, list the rule in disabled_rules.",
        CacheReason.PARTIAL: "Only some inputs of the batch were stored. The engine got only the others.",
        CacheReason.BROKEN_SEAL: "The entry had been tampered with. Find out who else can write to Redis.",
        CacheReason.STORE_UNAVAILABLE: "Redis did not answer. Bring it back.",
        CacheReason.NO_STORE: "The client sent Cache-Control: no-store. Drop that, and the answer is kept.",
        CacheReason.INCOMPLETE: "The answer failed or was cut off. See the engine, and the client's timeout.",
        CacheReason.EMPTY: "The answer had no text and no tool call. Raise max_tokens, if thinking used them all.",
        CacheReason.UNJOINED: "The stream had a field that cannot be joined. Ask without stream.",
        CacheReason.MALFORMED: "The engine's answer had a field of the wrong type. Upgrade the engine.",
        CacheReason.TOO_LARGE: "The answer was over 8 MiB or max_bytes. Ask for less, or raise max_bytes.",
        CacheReason.UNSAFE_ANSWER: "The answer matched a rule. If it is a false alarm, list it in disabled_rules.",
        CacheReason.NOT_WRITTEN: "An erase came in between, or the store was full or away.",
    }
)


def reasons_in(counts: Mapping[str, int]) -> list[Json]:
    """Takes a tenant's counts, and returns its reasons, the most frequent first. Redis may hold anything."""
    pairs = {tuple(name.split(":")[1:]): count for name, count in counts.items() if name.startswith("cache:")}
    reasons = [
        {"outcome": pair[0], "reason": pair[1] or None, "requests": count, "advice": ADVICE[pair[1] or pair[0]]}
        for pair, count in pairs.items()
        if len(pair) == 2 and pair[0] in tuple(CacheOutcome) and (pair[1] or pair[0]) in ADVICE
    ]
    return sorted(reasons, key=lambda reason: -reason["requests"])


def refusals_in(counts: Mapping[str, int]) -> list[Json]:
    found = Counter({code: count for code in REFUSALS if (count := counts.get(f"refusal:{code}"))})
    return [{"code": code, "requests": count, "advice": REFUSALS[code]} for code, count in found.most_common()]
