"""How each channel of a replica is fenced, when that was last proven, and what to do where it is not.

It describes what `upstream/isolation.py` decides for a request.
"""

from datetime import UTC, datetime
from typing import Literal, NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.engines import Fence
from kvfence.upstream.canary.monitor import CanaryTarget
from kvfence.upstream.canary.verdict import LEAK_FIX, Channel, State
from kvfence.upstream.replicas import Replica
from kvfence.upstream.routing import Upstream

CHANNELS = ("prefix", "media", "grammar", "eviction")
_CANARY_OFF = "The canary is off, so you vouch for this engine. To have it checked, set canary: true."
_WORST_FIRST = (State.LEAKING, State.UNVERIFIED, State.ISOLATED)


class Fencing(NamedTuple):
    state: Literal["proven", "fenced", "dedicated", "unchecked", "shared", "refused", "leaking"]
    """`fenced` is kept apart without a canary's proof, and `refused` by turning the requests away."""
    fence: str
    remedy: str | None = None


def channels_of(upstream: Upstream, replica: Replica) -> list[Json]:
    described = []
    for channel, describe in zip(CHANNELS, (_prefix, _media, _grammar, _eviction), strict=True):
        targets = _targets(replica, channel)
        worst = min(targets, key=lambda target: _rank(target.state), default=None)
        if owner := upstream.policy.dedicated_to:
            fencing = Fencing("dedicated", f"Only {owner} is routed here.")
        else:
            fencing = describe(upstream, replica, worst)
        # The oldest proof is the one that counts, since the channel is proven only if every model and route is.
        proven_at = min((target.proven_at for target in targets), default=0)
        when = f"{datetime.fromtimestamp(proven_at, UTC):%Y-%m-%dT%H:%M:%SZ}" if proven_at else None
        described.append({"channel": channel, **fencing._asdict(), "proven_at": when})
    return described


def _targets(replica: Replica, channel: str) -> list[CanaryTarget]:
    targets = replica.monitor.targets.values() if replica.monitor else ()
    if channel == Channel.PREFIX:
        return [target for target in targets if target.sets_replica_state]
    return [target for target in targets if target.channel == channel and not target.is_gone]


def _rank(state: State | None) -> float:
    return _WORST_FIRST.index(state) if state else 1.5


def _why(target: CanaryTarget) -> str:
    return f"On {target.model}, {target.verdict.reason}." if target.verdict else ""


def _prefix(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    own = {
        Fence.SALT: "Each tenant's requests carry a secret salt",
        Fence.MARKER: "Each tenant's prompts open with a secret marker",
        Fence.NO_CACHE: "Prompt caching is turned off",
    }[upstream.engine.fence]
    if upstream.canary is None:
        return Fencing("unchecked", f"{own}.", _CANARY_OFF)
    if worst and worst.state is State.LEAKING:
        return Fencing(
            "leaking", "Requests are refused, since the engine ignores its fence.", f"{_why(worst)} {LEAK_FIX}"
        )
    if worst and worst.state is State.ISOLATED:
        return Fencing("proven", f"{own}.")
    remedy = (worst and _why(worst)) or "The canary has no verdict yet. If that lasts, see whether the engine is up."
    if upstream.canary.require_verified:
        return Fencing("refused", "Requests are refused until the fence is proven.", remedy)
    return Fencing(
        "fenced", own + ("." if upstream.engine.fence is Fence.MARKER else ", and a secret marker is added."), remedy
    )


def _media(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    prove = "No canary checks this. To test it, run kvfence probe --only media_timing."
    status = replica.plugin_status
    if status and replica.state == State.ISOLATED and 0 < replica.pods <= status.ranks:
        return Fencing("fenced", "The plugin mixes the salt into each media hash.", prove)
    if upstream.engine.hashes_image_files:
        return Fencing("fenced", "Each image gets a secret tag. Other media get a secret id, or are refused.", prove)
    tagged = "Each image gets a secret tag, which this engine may ignore"
    if upstream.canary is None:
        return Fencing("unchecked", f"{tagged}.", _CANARY_OFF)
    if worst is None or worst.state is None:
        return Fencing("fenced", f"{tagged}, so the first image waits for a timing check.")
    if worst.state is State.ISOLATED:
        return Fencing("proven", "Each image gets a secret tag, and the clock shows no reuse.")
    return Fencing("refused", "Images are refused.", f"{_why(worst)} Give the tenant an upstream with dedicated_to.")


def _grammar(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    if upstream.canary is None:
        return Fencing("unchecked", "Nothing hides whether a schema was compiled before.", _CANARY_OFF)
    if worst and worst.state is State.ISOLATED:
        return Fencing("proven", "The engine shares no compiled grammar between tenants.")
    held = "A tenant's first use of a schema is held to a fixed time."
    if worst is None or worst.state is None:
        return Fencing("fenced", held, "It is checked once a tenant sends a schema.")
    return Fencing("fenced", held, "To end that wait on vLLM, install the plugin or set VLLM_XGRAMMAR_CACHE_MB=0.")


def _eviction(upstream: Upstream, replica: Replica, worst: CanaryTarget | None) -> Fencing:
    status, shared = (
        replica.plugin_status,
        "One tenant's flood can evict another's prompts. It reveals load, not content.",
    )
    if status and status.is_active:
        prove = "No canary checks this. To test it, run kvfence probe --evict."
        return Fencing("fenced", "The plugin keeps each tenant's share of the KV cache.", prove)
    if not upstream.engine.has_plugin:
        return Fencing("shared", shared, "Use vLLM with kvfence's plugin, or dedicated_to.")
    cause = f"The plugin is off: {status.why_off}." if status else "The engine has not said whether it has the plugin."
    return Fencing("shared", shared, f"{cause} Install plugins/vllm beside vLLM, or use dedicated_to.")
