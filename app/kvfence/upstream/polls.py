"""Lets all processes share one poll of a pod, so that what a pod is asked does not grow with their number."""

import time
from contextlib import suppress
from typing import NamedTuple

import orjson
from cryptography.fernet import InvalidToken

from kvfence.apis.content import Json
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.notices import Noticeboard, sealed_place
from kvfence.upstream.routing import Upstream

_TURN, _OLDEST = 0.9, 2.5
"""In periods: how long one process has the turn to ask, and how old an answer the others accept meanwhile."""


class PollBoard(NamedTuple):
    notices: Noticeboard
    key: bytes


class SharedPoll:
    """Only an answer is shared, sealed with its time. If the store withholds it, each process asks for itself."""

    def __init__(self, client: UpstreamClient, board: PollBoard, period: float) -> None:
        self._client, self._board, self._period = client, board, period
        self._must_ask = False

    def distrust(self) -> None:
        """The pod may have been replaced since anyone asked it."""
        self._must_ask = True

    async def fetch(self, upstream: Upstream, url: str, payload: bytes | None = None) -> Json:
        """A replica that takes traffic is always asked, since each process must know whether it can reach that."""
        if payload or not upstream.policy.pods:
            return await self._client.fetch(upstream, url, payload)
        notices, began = self._board.notices, time.time()
        name, seal = sealed_place(self._board.key, url.encode(), (upstream.api_key or "").encode())
        with suppress(InvalidToken):
            asked_at, answer = orjson.loads(seal.decrypt(await notices.notice(name) or b""))
            if not self._must_ask and await self._will_do(name, abs(began - asked_at) / self._period):
                return dict(answer)
        self._must_ask = True
        answer = await self._client.fetch(upstream, url)
        self._must_ask = False
        await notices.notice(name, seal.encrypt(orjson.dumps([began, answer])), _OLDEST * self._period)
        return answer

    async def _will_do(self, name: str, age: float) -> bool:
        if age < _TURN or age > _OLDEST:
            return age < _TURN
        return await self._board.notices.notice(f"{name}-turn", b"1", _TURN * self._period, replace=False) is not None
