"""How each channel of a replica is fenced, when that was last proven, and what to do where it is not.

It describes what `upstream/isolation.py` decides for a request.
"""

from datetime import UTC, datetime
from types import MappingProxyType
from typing import Literal, NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.engines import Fence
from kvfence.apis.registry import APIS
from kvfence.upstream.addresses import SHARED_FIX
from kvfence.upstream.canary.runner import TargetRunner
from kvfence.upstream.canary.target import CanaryTarget
from kvfence.upstream.canary.verdict import LEAK_FIX, Channel, State
from kvfence.upstream.plugin.status import GRAMMARS, MEDIA, PODS_FIX
from kvfence.upstream.replica import Replica
from kvfence.upstream.routing import Upstream

CHANNELS = ("prefix", "media", "grammar", "eviction")
MEANINGS = MappingProxyType(
    {
        "proven": "The canary has shown that what one tenant sends here is not reused for another.",
        "fenced": "Tenants are kept apart here, by a means that the canary has not proven.",
        "dedicated": "Only one tenant is routed here, so there is nobody to share with.",
        "unchecked": "The canary is off or has no verdict yet, so nothing has tested this.",
        "shared": "Tenants can evict each other's cached prompts, which reveals load but no content.",
        "refused": "The requests that cannot be shown to stay apart are turned away.",
        "leaking": "The canary saw one caller's prompt reused for another, so the requests at risk are refused.",
        "isolated": "The canary has shown that this replica reuses a prompt only for the tenant that sent it.",
        "uncached": "This replica reused none of the canary's prompts, not even for the caller that sent it.",
        "unverified": "The canary could not prove isolation here, so prompts get a secret marker or are refused.",
        "down": "This replica does not answer, or fails every request.",
        "public": "The engine holds this prefix once, and tenants reuse it.",
        "unproven": "Tenants do not reuse this prefix, since the canary has not proven the text after it private.",
        "pending": "This prefix is not shared yet, and waits for the engine or the canary.",
        "too_short": "This prefix fills no block of the engine's cache, so there is nothing to share.",
        "off": "This engine cannot share prefixes, so each tenant computes its own copy.",
        "no_room": "The public prefixes do not fit in the engine's cache, so this one is not shared.",
        "failed": "This prefix could not be published, so each tenant computes its own copy.",
    }
)
"""What each state of a channel, a replica or a public prefix means."""
_CANARY_OFF = "The canary is off, so you vouch for this engine. To have it checked, set `canary: true`."
_UNMARKED = "Prompts that can take no marker are refused."
_DEDICATE = "To serve them, give the tenant an engine of its own, with dedicated_to."


class Fencing(NamedTuple):
    state: Literal["proven", "fenced", "dedicated", "unchecked", "shared", "refused", "leaking"]
    """`fenced` is kept apart without a canary's proof, and `refused` by turning the requests away."""
    fence: str
    remedy: str | None = None


def channels_of(upstream: Upstream, replica: Replica) -> list[Json]:
    described, model = [], _tenants_name_for_a_model(upstream, replica)
    # A router has no caches of its own, and can only lose the salt.
    describers = (_prefix,) if replica.is_router else (_prefix, _media, _grammar, _eviction)
    for channel, describe in zip(CHANNELS, describers, strict=False):
        fencing = describe(upstream, replica, worst_of(replica, channel))
        if upstream.is_dedicated and fencing.state not in ("leaking", "refused"):
            fencing = Fencing("dedicated", f"Only {upstream.policy.dedicated_to} is routed here.")
        fencing = fencing._replace(remedy=fencing.remedy and upstream.commands.completed(fencing.remedy, model))
        described.append({"channel": channel, **fencing._asdict(), **_times(_runners_of(replica, channel))})
    return described


def targets_of(replica: Replica, channel: str) -> list[CanaryTarget]:
    return [runner.target for runner in _runners_of(replica, channel)]


def worst_of(replica: Replica, channel: str = Channel.PREFIX) -> CanaryTarget | None:
    return min(targets_of(replica, channel), key=lambda target: _rank(target.state), default=None)


def leak_of(replica: Replica) -> CanaryTarget | None:
    return next((target for target in replica.targets if target.state is State.LEAKING), None)


def _runners_of(replica: Replica, channel: str) -> list[TargetRunner]:
    """A leak after a public prefix is a leak of the prefix cache."""
    runners = replica.monitor.runners if replica.monitor else ()
    return [
        one for one in runners if (Channel.PREFIX if one.target.sets_replica_state else one.target.channel) == channel
    ]


def _times(runners: list[TargetRunner]) -> Json:
    """The oldest check and proof count, since a channel is proven only if every model and route is."""
    is_checking = any(runner.is_checking for runner in runners)
    times = {
        "proven_at": min((runner.target.proven_at for runner in runners), default=0),
        "checked_at": min((runner.target.checked_at for runner in runners), default=0),
        "next_check_at": 0 if is_checking else min(filter(None, (one.next_check_at for one in runners)), default=0),
    }
    shown = {
        name: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}" if at else None for name, at in times.items()
    }
    return {**shown, "is_checking": is_checking}


def _tenants_name_for_a_model(upstream: Upstream, replica: Replica) -> str | None:
    return next(filter(upstream.match_rank, [*upstream.policy.aliases, *replica.heartbeat.models]), None)


def _rank(state: State | None) -> float:
    """A check with no verdict yet is better than one that failed, and worse than any proof."""
    return state.strength if state else State.UNVERIFIED.strength + 0.5


def why(target: CanaryTarget) -> str:
    return f"For {target.model} on {target.api.route}, {target.verdict.reason}." if target.verdict else ""


def _own_fence(upstream: Upstream) -> str:
    words = {Fence.SALT: "a secret salt", Fence.MARKER: "a secret marker", Fence.NO_CACHE: "prompt caching turned off"}
    engine = upstream.engine
    routes = [route for route in engine.exceptions if APIS[route].generates]
    others = "".join(f"; on {route}, {words[engine.fence_for(route)]}" for route in routes)
    return f"Each tenant's requests have {words[engine.fence]}{others}."


def _prefix(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    own = "The router passes each tenant's fence on to its pods." if replica.is_router else _own_fence(upstream)
    if upstream.canary is None:
        return Fencing("unchecked", own, SHARED_FIX if upstream.shares_address else _CANARY_OFF)
    if worst and worst.state is State.LEAKING:
        culprit = "router loses" if replica.is_router else "engine ignores"
        return Fencing("leaking", f"The {culprit} its fence, so requests are refused.", f"{why(worst)} {LEAK_FIX}")
    if replica.is_awaiting_proof:
        return Fencing("fenced", f"{own} Its plugin vouches for that, until the canary has a verdict.")
    if worst and worst.state is State.UNCACHED:
        return Fencing("fenced", f"{own} A longer prompt than the canary has tried gets a marker.", why(worst))
    if worst and worst.state is State.ISOLATED:
        unmarked = [one for one in targets_of(replica, Channel.UNMARKED) if one.state is State.UNVERIFIED]
        return (
            Fencing("proven", f"{own} {_UNMARKED}", f"{why(unmarked[0])} {_DEDICATE}")
            if unmarked
            else Fencing("proven", own)
        )
    remedy = (worst and why(worst)) or "The canary has no verdict yet. If that lasts, see whether the engine is up."
    if upstream.canary.require_verified:
        remedy += " Remove that cause, or turn require_verified off."
        return Fencing("refused", "Requests are refused until the fence is proven.", remedy)
    second = "Where that is not proven, prompts get a marker, and those that can take none may be refused."
    return Fencing("fenced", f"{_own_fence(upstream)} {second}", remedy)


def _plugin_partitions(replica: Replica, part: str) -> bool:
    return replica.state == State.ISOLATED and replica.plugin_fences(part)


def _media(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    if upstream.canary is None:
        return Fencing(
            "unchecked", "Inline images get a secret tag. Other media are sent even if unfenced.", _CANARY_OFF
        )
    prove = "No canary checks this. To test it, run `kvfence probe --only media_timing`."
    if _plugin_partitions(replica, MEDIA):
        return Fencing("fenced", "The plugin mixes the salt into each media hash.", prove)
    if upstream.engine.hashes_image_files:
        return Fencing("fenced", "Each image gets a secret tag. Other media get a secret id, or are refused.", prove)
    tagged = "Each image gets a secret tag, and other media are refused."
    if worst is None or worst.state is None:
        return Fencing("fenced", tagged, "This engine may ignore the tag, so the first image waits for a timing check.")
    if worst.state is State.ISOLATED:
        return Fencing("proven", tagged)
    if worst.state is State.UNCACHED:
        return Fencing("fenced", tagged, why(worst))
    return Fencing("refused", "Images and other media are refused.", f"{why(worst)} {_DEDICATE}")


def _grammar(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    if upstream.canary is None:
        return Fencing("unchecked", "Nothing hides whether a schema was compiled before.", _CANARY_OFF)
    if _plugin_partitions(replica, GRAMMARS):
        prove = "No canary checks this. To test it, run `kvfence probe --only grammar_timing`."
        return Fencing("fenced", "The plugin keeps each salt's compiled grammars apart.", prove)
    if worst and worst.state is State.ISOLATED:
        return Fencing("proven", "The engine shares no compiled grammar between tenants.")
    if worst and worst.state is State.UNCACHED:
        return Fencing("fenced", "The engine keeps no compiled grammar.", why(worst))
    held = "A tenant's first use of a schema is held to a fixed time."
    if remedy := replica.plugin_status and replica.plugin_status.unfenced.get(GRAMMARS):
        return Fencing("fenced", held, f"The plugin could not fence grammars. {remedy}")
    if worst is None or worst.state is None:
        return Fencing("fenced", held, "It is checked once a tenant sends a schema.")
    if replica.plugin_status and replica.plugin_status.ranks:
        return Fencing(
            "fenced", held, "The plugin ends that wait once the salt is proven, and each pod's URL is listed."
        )
    return Fencing("fenced", held, "To end that wait on vLLM, install the plugin or set VLLM_XGRAMMAR_CACHE_MB=0.")


def _eviction(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    status, shared = (
        replica.plugin_status,
        "One tenant's flood can evict another's prompts. It reveals load, not content.",
    )
    if status and status.is_active and replica.pods > status.ranks:
        return Fencing("shared", shared, f"The plugin answers for only some pods behind this URL. {PODS_FIX}")
    if status and status.is_active:
        prove = "No canary checks this. To test it, run `kvfence probe --only prefix_eviction`."
        return Fencing("fenced", "The plugin keeps each tenant's share of the KV cache.", prove)
    if not upstream.engine.has_plugin:
        return Fencing("shared", shared, "Use vLLM with kvfence's plugin, or dedicated_to.")
    if status and status.ranks:
        cause = f"The plugin is installed but off: {status.why_off}."
        return Fencing("shared", shared, f"{cause} {status.remedy or 'This engine has no use for it.'}")
    cause = f"The plugin is off: {status.why_off}." if status else "The engine has not said whether it has the plugin."
    return Fencing("shared", shared, f"{cause} Install plugins/vllm beside vLLM, or use dedicated_to.")
