"""Runs the canary check for one channel."""

from types import MappingProxyType

from kvfence.errors import UpstreamError
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.prefix import prefix_verdict
from kvfence.upstream.canary.timing import grammar_verdict, media_verdict, unmarked_verdict
from kvfence.upstream.canary.verdict import Channel, State, Verdict

_CHECKS = MappingProxyType(
    {
        Channel.PREFIX: prefix_verdict,
        Channel.UNMARKED: unmarked_verdict,
        Channel.MEDIA: media_verdict,
        Channel.GRAMMAR: grammar_verdict,
    }
)


async def check(caller: CanaryClient, channel: Channel) -> Verdict:
    """Raises `UpstreamError` if the engine is down. Any other failed call gives an `UNVERIFIED` verdict."""
    try:
        return await _CHECKS[channel](caller)
    except UpstreamError as error:
        if error.is_outage:
            raise
        reason = f"its call failed with {error.status}: {error.message[:300]}"
        return Verdict(State.UNVERIFIED, reason, error.status in (429, 502, 504), unknown_model=error.status == 404)
