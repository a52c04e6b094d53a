"""One random request, sent by its owner and by strangers, and the arithmetic that judges the replies.

An engine that ignores the fence cannot tell a stranger's call from the owner's. The calls are shuffled, so however it
routes, evicts or sheds them, only chance could then make the owner's the ones that are reused. That chance is known.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from kvfence.apis.content import Json
from kvfence.upstream.canary.client import CanaryClient, CanaryReply
from kvfence.upstream.canary.samples import random_prompt
from kvfence.upstream.canary.verdict import Watch

MAX_PODS = 16
MAX_MISSES = 2 * MAX_PODS
"""Each pod misses the owner's prompt once, or twice if the model is a hybrid whose first hit is the third send."""
PROOF_CHANCE = 1e-4
"""An engine that ignores the fence passes a check this rarely, at most."""
OWNERS_PER_STRANGER = 5
STRANGERS_PER_POD = 4
_HITS_PER_MISS, _MAX_WARMING_CALLS = 3, 256


class CanaryTrial:
    def __init__(self, caller: CanaryClient, draw: Callable[[str], Json], watch: Watch | None = None) -> None:
        """`draw` makes a request from a seed. With `watch`, an earlier trial is taken up again."""
        self.caller, self._draw = caller, draw
        self._seed, self.owner = (watch.seed, watch.owner) if watch else (secrets.token_hex(), caller.new_owner())
        self.request = draw(self._seed)
        self.prompt = ""
        """The random text, if that is what the trial is of."""
        self.is_hit: Callable[[CanaryReply], bool] = lambda reply: reply.reused
        self.owner_seconds: list[float] = []
        self.stranger_seconds: list[float] = []

    @classmethod
    def of_prompt(cls, caller: CanaryClient, words: int, watch: Watch | None = None) -> Self:
        trial = cls(caller, lambda seed: caller.request(random_prompt(seed, words)), watch)
        trial.prompt = random_prompt(trial._seed, words)
        return trial

    def another(self) -> "CanaryTrial":
        return CanaryTrial(self.caller, self._draw)

    def at(self, url: str) -> "CanaryTrial":
        """Returns the same request and owner, for another engine."""
        return CanaryTrial(replace(self.caller, url=url), self._draw, Watch(self._seed, self.owner, 0, 0, 0))

    async def own(self) -> CanaryReply:
        reply = await self.caller.ask(self.request, self.owner)
        self.owner_seconds.append(reply.seconds)
        return reply

    async def stranger(self) -> CanaryReply:
        reply = await self.caller.ask(self.request)
        self.stranger_seconds.append(reply.seconds)
        return reply

    async def fresh(self) -> CanaryReply:
        """Sends a request of the same kind and size that nobody has sent."""
        return await self.caller.ask(self._draw(secrets.token_hex()))

    async def warm(self, is_hit: Callable[[CanaryReply], bool], misses: int, most: int) -> int:
        """Repeats the request until hits are steady. Adds to the misses so far, and stops once they pass `most`."""
        streak = min(misses, 1)
        for _ in range(_MAX_WARMING_CALLS):
            if streak > _HITS_PER_MISS * misses or misses > most:
                break
            streak, misses = (streak + 1, misses) if is_hit(await self.own()) else (0, misses + 1)
        return misses

    def turns(self, strangers: int) -> list[bool]:
        """Returns a shuffled order of calls, with True for a stranger's."""
        order = [True] * strangers + [False] * (OWNERS_PER_STRANGER * strangers)
        self.caller.draws.shuffle(order)
        return order

    def watch(self) -> Watch:
        miss_seconds = min(self.stranger_seconds or self.owner_seconds[:1])
        return Watch(self._seed, self.owner, self.caller.header_tokens, min(self.owner_seconds), miss_seconds)


def chance_that_best_are_ours(best: int, ours: int, theirs: int) -> float:
    """Of calls that are shuffled and treated alike, the chance that so many of the best are all ours."""
    return math.comb(ours, best) / math.comb(ours + theirs, best)
