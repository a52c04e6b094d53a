"""Which weights stand behind each of an upstream's model names, by the `root` in its lists of models.

They are part of the cache key. The last ones seen are kept in the store, so that a gateway that starts while the engine
is away still finds its answers. The store can lose them, which causes misses, and cannot forge them.
"""

import asyncio
import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import orjson
from cryptography.fernet import InvalidToken

from kvfence.apis.content import Json
from kvfence.upstream.notices import Noticeboard, sealed_place

SHARE_SECONDS = 5
KEPT_SECONDS = 30 * 86_400
LISTING_SECONDS = 15
"""A replica that has listed nothing for this long no longer counts, once another has."""
_COMPARE_SECONDS = 0.5
MAX_UNLISTED = 256
"""So many models are remembered beyond those now listed, since their replica may only be down."""


class WeightsBoard:
    def __init__(self, board: Noticeboard, key: bytes) -> None:
        self._board, self._key = board, key

    async def read(self, upstream: str) -> dict[str, str]:
        name, seal = sealed_place(self._key, upstream.encode())
        with suppress(InvalidToken):
            return dict(orjson.loads(seal.decrypt(await self._board.notice(name) or b"")))
        return {}

    async def post(self, upstream: str, by_model: dict[str, str]) -> None:
        name, seal = sealed_place(self._key, upstream.encode())
        await self._board.notice(name, seal.encrypt(orjson.dumps(by_model)), KEPT_SECONDS)


class ModelWeights:
    def __init__(self, former: "ModelWeights | None" = None) -> None:
        self.recalled = asyncio.Event()
        """Set once the store has been asked, whatever it said."""
        self._by_model: dict[str, str] = former._by_model if former else {}
        self._listings: dict[str, tuple[float, dict[str, str]]] = {}
        self._changed, self._compared_at = asyncio.Event(), 0.0

    def key_of(self, model: str) -> tuple[bytes, ...]:
        """The model's part of a cache key. It is empty for an engine that names no root."""
        digest = self._by_model.get(model)
        return (digest.encode(),) if digest else ()

    def on_listed(self, url: str, models: list[Json]) -> None:
        """While replicas differ, as in a rollout, their answers are kept apart from those before and after."""
        now, roots = time.monotonic(), _roots_in(models)
        # With hundreds of pods, going through all of them for each one's listing would take the process's time.
        if now < self._compared_at + _COMPARE_SECONDS and url in self._listings and self._listings[url][1] == roots:
            self._listings[url] = now, roots
            return
        self._compared_at = now
        self._listings = {one: seen for one, seen in self._listings.items() if seen[0] > now - LISTING_SECONDS}
        self._listings[url] = now, roots
        listed = _digests(roots for _, roots in self._listings.values())
        unlisted = [pair for pair in self._by_model.items() if pair[0] not in listed]
        if (by_model := dict(unlisted[-MAX_UNLISTED:]) | listed) != self._by_model:
            self._by_model = by_model
            self._changed.set()

    async def share(self, board: WeightsBoard, upstream: str) -> None:
        """A process that sees the engine posts what it sees, and one that does not takes the others' word."""
        while True:
            self._changed.clear()
            if not self._sees_engine():
                recalled = await board.read(upstream)
                self._by_model = recalled if recalled and not self._sees_engine() else self._by_model
            elif any(self._by_model.values()):
                await board.post(upstream, self._by_model)
            self.recalled.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(SHARE_SECONDS):
                    await self._changed.wait()

    def _sees_engine(self) -> bool:
        return any(at > time.monotonic() - LISTING_SECONDS for at, _ in self._listings.values())


def _roots_in(models: list[Json]) -> dict[str, str]:
    """An adapter's answers also depend on its parent's weights."""
    roots = {model["id"]: root if type(root := model.get("root")) is str else "" for model in models}
    parents = {model["id"]: parent for model in models if type(parent := model.get("parent")) is str}
    return roots | {name: f"{roots[name]}\n{roots.get(parent, '')}" for name, parent in parents.items()}


def _digests(listings: Iterable[dict[str, str]]) -> dict[str, str]:
    found: defaultdict[str, set[str]] = defaultdict(set)
    for roots in listings:
        for name, root in roots.items():
            found[name].add(root)
    return {
        name: hashlib.sha256(orjson.dumps(sorted(roots))).hexdigest()[:16] if any(roots) else ""
        for name, roots in found.items()
    }
