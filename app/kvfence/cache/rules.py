"""Whether a request may use the cache: what the policy says, and what the client's `Cache-Control` says."""

from typing import NamedTuple

from kvfence.cache.outcome import Reason
from kvfence.errors import BadRequestError
from kvfence.protocol.call import Call
from kvfence.tenancy.scope import Scope

_RANDOM_SEED = -1
"""To vLLM and llama.cpp, this seed means no seed."""


class CacheControl(NamedTuple):
    no_cache: bool = False
    no_store: bool = False
    only_if_cached: bool = False
    max_age: float = float("inf")

    @classmethod
    def parse(cls, header: str | None) -> "CacheControl":
        if not header:
            return cls()
        pairs = [directive.partition("=") for directive in header.lower().split(",")]
        names = {name.strip() for name, _, _ in pairs}
        ages = [value.strip().strip('"') for name, _, value in pairs if name.strip() == "max-age"]
        if not all(age.isascii() and age.isdigit() for age in ages):
            raise BadRequestError("invalid_header", "Cache-Control's max-age must be a whole number of seconds.")
        max_age = min(map(float, ages), default=float("inf"))
        return cls("no-cache" in names, "no-store" in names, "only-if-cached" in names, max_age)


def why_never_cached(scope: Scope, flagged: bool) -> Reason | None:
    """Whatever the API."""
    if flagged:
        return Reason.FINDINGS
    if not (scope.policy.max_entries and scope.policy.max_bytes):
        return Reason.DISABLED
    return Reason.NO_USER if scope.solitary else None


def why_bypass(scope: Scope, call: Call, flagged: bool) -> Reason | None:
    if reason := why_never_cached(scope, flagged):
        return reason
    if any(media.fetched for media in call.reading.media):
        return Reason.REMOTE_MEDIA
    return None if _mode_admits(scope.policy.mode, call) else Reason.SAMPLED


def _mode_admits(mode: str, call: Call) -> bool:
    if mode == "all" or not call.api.generates or call.body.get("seed", _RANDOM_SEED) != _RANDOM_SEED:
        return True
    temperature = call.body.get("temperature")
    return mode == "unsampled" if temperature is None else temperature == 0
