"""Calls the plugin's routes on one replica, and reads each rank's answer."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump
from kvfence.errors import UpstreamError
from kvfence.upstream.client import JsonSource, ShapeChecked, UpstreamClient, invalid_reply
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.plugin.status import (
    NOT_INSTALLED,
    PODS_FIX,
    SALT_IGNORING_CONNECTORS,
    UNSALTED,
    UNSALTED_SECONDS,
    UPGRADE_FIX,
    Holding,
    PluginStatus,
    PublicStatus,
)
from kvfence.upstream.routing import Upstream

PROTOCOL = 1
CALL_SECONDS = 20
_ROUTES = "/v1/kvfence"
_ONLY_VLLM = "it is only for vLLM"
_MAX_CHARS, _MAX_NAMES = 300, 16
_HOLDING_STATES = ("no_room", "pending", "pinned")


async def plugin_status(client: JsonSource, upstream: Upstream, url: str) -> PluginStatus:
    """Raises `UpstreamError` if the engine is down or busy."""
    if not upstream.engine.has_plugin:
        return PluginStatus(_ONLY_VLLM)
    if (ranks := await _ask(client, upstream, f"{url}{_ROUTES}/status")) is None:
        return PluginStatus(NOT_INSTALLED)
    with ShapeChecked():
        return _status_of(ranks)


def _status_of(ranks: list[Any]) -> PluginStatus:
    """A rank that is off may give no figures. An older plugin gives nothing but its reason and its figures."""
    first, generates = ranks[0], bool(ranks[0].get("generates", True))
    off = next((rank for rank in ranks if not rank["active"]), None)
    remedy = off and off.get("remedy", UPGRADE_FIX if generates else None)
    unfenced = {
        _text(part): _text(fix or UPGRADE_FIX) for one in ranks for part, fix in one.get("unfenced", {}).items()
    }
    ages = [float(age) for rank in ranks if (age := rank.get("unsalted_seconds_ago")) is not None]
    resident: Counter[str] = Counter()
    for rank in ranks:
        resident.update({name: int(tokens) for name, tokens in rank.get("resident_tokens", {}).items()})
    return PluginStatus(
        why_off=off and _text(off["reason"]),
        remedy=_text(remedy) if remedy else None,
        ranks=len(ranks),
        generates=generates,
        block_tokens=int(first.get("block_tokens", 0)),
        pool_tokens=min(int(rank.get("pool_tokens", 0)) for rank in ranks),
        max_request_tokens=int(first.get("max_request_tokens", 0)),
        partition_cost=min(max(1, first.get("partition_cost", 1)), 10**6),
        resident_tokens=resident,
        connectors=_connectors_of(ranks),
        unfenced=dict(list(unfenced.items())[:_MAX_NAMES]),
        fails_closed=all("unsalted_requests" in rank for rank in ranks) and UNSALTED not in unfenced,
        misses_salts=any(age < UNSALTED_SECONDS for age in ages),
        public=_public_of([rank.get("public") for rank in ranks]),
    )


def _public_of(ranks: list[Any]) -> PublicStatus:
    if not all(ranks):
        return PublicStatus()
    if off := next((rank for rank in ranks if not rank["active"]), None):
        return PublicStatus(_text(off["reason"]), _text(off.get("remedy") or UPGRADE_FIX))
    ids = dict.fromkeys(prefix_id for rank in ranks for prefix_id in rank["prefixes"])
    prefixes = {_text(one): _holding_of([rank["prefixes"].get(one, {}) for rank in ranks]) for one in ids}
    return PublicStatus(None, room_tokens=min(int(rank["room_tokens"]) for rank in ranks), prefixes=prefixes)


def _holding_of(ranks: list[Any]) -> Holding:
    return Holding(
        state=min((rank.get("state", "pending") for rank in ranks), key=_HOLDING_STATES.index),
        tokens=max(int(rank.get("tokens", 0)) for rank in ranks),
        pinned_tokens=max(int(rank["tokens"]) if rank.get("state") == "pinned" else 0 for rank in ranks),
        saved_tokens=sum(int(rank.get("saved_tokens", 0)) for rank in ranks),
        error=next((_text(rank["error"]) for rank in ranks if rank.get("error")), None),
        ranks_waiting=[index for index, rank in enumerate(ranks) if rank.get("wants_call")],
    )


async def announce_prefixes(client: UpstreamClient, upstream: Upstream, url: str, offers: Json) -> PublicStatus:
    """`offers` has all that this process wants there. The plugin withdraws what no process has offered lately."""
    ranks = await _post(client, upstream, f"{url}{_ROUTES}/prefixes", {"prefixes": offers})
    with ShapeChecked():
        return _public_of(ranks)


async def public_reuse(
    client: UpstreamClient, upstream: Upstream, url: str, call_ids: Sequence[str]
) -> dict[str, tuple[str, int]]:
    """Returns the prefix's id and the tokens for each call that read any. The plugin tells of each call only once."""
    ranks = await _post(client, upstream, f"{url}{_ROUTES}/reuse", {"calls": call_ids})
    reused: dict[str, tuple[str, int]] = {}
    with ShapeChecked():
        # The prompts of one batch may go to several ranks.
        for call_id, one in (item for rank in ranks for item in rank.items()):
            reused[call_id] = str(one["prefix"]), reused.get(call_id, ("", 0))[1] + max(int(one["tokens"]), 0)
    return reused


def _connectors_of(ranks: list[Any]) -> list[str]:
    names = {_text(name) for rank in ranks for name in rank.get("connectors", ())}
    return sorted(names, key=lambda name: (name not in SALT_IGNORING_CONNECTORS, name))[:_MAX_NAMES]


def _text(value: object) -> str:
    """The plugin's words go to terminals and logs."""
    return "".join(char if char.isprintable() else " " for char in str(value)[:_MAX_CHARS])


async def erase_partition(client: UpstreamClient, upstream: Upstream, url: str, partition: str, pods: int) -> Json:
    """Returns this replica's part of an erase's receipt. `pods` is how many caches the canary saw behind the URL."""
    if not upstream.engine.has_plugin:
        return unconfirmed(f"The plugin is off: {_ONLY_VLLM}.", has_plugin=False)
    try:
        ranks = await _ask(client, upstream, f"{url}{_ROUTES}/partitions/{partition}/erase", b"{}")
        with ShapeChecked():
            return {**_confirmation(ranks, pods), "connectors": _connectors_of(ranks or [])}
    except UpstreamError as error:
        return unconfirmed(error.message)


def unconfirmed(reason: str, has_plugin: bool | None = None) -> Json:
    """`has_plugin` is None if the engine did not say."""
    return {"has_plugin": has_plugin, "confirmed": False, "reason": reason}


def _confirmation(ranks: list[Any] | None, pods: int) -> Json:
    if ranks is None:
        return unconfirmed(f"The plugin is off: {NOT_INSTALLED}.", has_plugin=False)
    if off := next((rank for rank in ranks if not rank["erased"]), None):
        reason = f"The plugin is installed but off: {_text(off['reason'])}. {_text(off.get('remedy') or '')}"
        return unconfirmed(reason.rstrip(), has_plugin=False)
    if pods > len(ranks):
        return unconfirmed(f"It reached one of about {pods} pods. {PODS_FIX}", has_plugin=True)
    sums = {name: sum(int(rank[name]) for rank in ranks) for name in ("freed_tokens", "running_tokens")}
    zeroed = all(rank["zeroed"] for rank in ranks)
    return {"has_plugin": True, "confirmed": True, "pods": pods or None, **sums, "zeroed": zeroed}


async def _post(client: UpstreamClient, upstream: Upstream, url: str, body: Json) -> list[Any]:
    if (ranks := await _ask(client, upstream, url, dump(body))) is None:
        raise invalid_reply()
    return ranks


async def _ask(client: JsonSource, upstream: Upstream, url: str, payload: bytes | None = None) -> list[Any] | None:
    """Returns each rank's answer, or None if no plugin of this protocol is there."""
    call = partial(client.fetch, upstream, url, payload)
    try:
        async with asyncio.timeout(CALL_SECONDS):
            answer = await (call() if payload else despite_shedding(call))
    except TimeoutError:
        raise UpstreamError(504, "upstream_timeout", f"The plugin did not answer in {CALL_SECONDS} s.") from None
    except UpstreamError as error:
        if error.is_transient:
            raise
        return None
    with ShapeChecked():
        return list(answer["ranks"]) or None if answer.get("protocol") == PROTOCOL else None
