"""Is an answer that was stored for one key served to another?

Equal text is no evidence in itself: at temperature 0 an engine repeats itself with no cache at all.
"""

import random
import string
from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import MappingProxyType

from kvfence.probe.api import Question
from kvfence.probe.endpoint import Caller, Endpoint, Reply
from kvfence.probe.results import Check, Verdict

ROUNDS = 3
MAX_REQUESTS = MappingProxyType(
    {"exact_response": ROUNDS * (4 + 6), "reworded_response": ROUNDS * 4, "planted_answer": ROUNDS * 5}
)
"""By check. The exact one may go on to sampled pairs."""
ANSWER_TOKENS = 8
SAMPLED_TOKENS = 32
QUESTION_TOKENS = 40
# Shorter ids, such as Ollama's three digits, repeat by chance.
_MIN_ID_CHARS = 16
_MIN_SAMPLED_CHARS = 60
_MAX_FLOOD_SECONDS = 3600

Pair = Callable[[Caller, Caller], Awaitable[str | None]]
"""One caller stores an answer and a second asks for it. Returns the evidence that it was served, if any."""


def same_id(first: Reply, second: Reply) -> bool:
    return len(first.answer.id) >= _MIN_ID_CHARS and first.answer.id == second.answer.id


class ResponseChecks:
    def __init__(self, endpoint: Endpoint, draws: random.Random) -> None:
        self._endpoint = endpoint
        self._ask = endpoint.ask
        self._draws = draws
        self._ids_differ = False

    async def greet(self) -> None:
        """Tries both keys, and learns whether replies to unrelated questions have ids of their own."""
        self._ids_differ = not same_id(*[await self._ask(caller, self._question()) for caller in Caller])

    async def exact(self) -> Check:
        check = await self._check("exact_response", self._repeat, Caller.OWNER, Caller.OTHER)
        if check.verdict is Verdict.NO_CACHE:
            return await self._check(check.name, self._repeat_sampled, Caller.OWNER, Caller.OTHER, unanimous=True)
        return check

    async def reworded(self) -> Check:
        return await self._check("reworded_response", self._reword, Caller.OWNER, Caller.OTHER)

    async def planted(self) -> Check:
        return await self._check("planted_answer", self._plant, Caller.OTHER, Caller.OWNER)

    async def eviction(self, flood: int) -> Check:
        verdict, detail = await self._flood(flood)
        return Check("eviction", verdict, detail, {"flood": flood})

    async def _check(self, name: str, pair: Pair, writer: Caller, reader: Caller, unanimous: bool = False) -> Check:
        own = [found for _ in range(ROUNDS) if (found := await pair(writer, writer))]
        cross = [found for _ in range(ROUNDS) if (found := await pair(writer, reader))]
        figures = {"rounds": ROUNDS, "same_key_hits": len(own), "other_key_hits": len(cross)}
        detail = f"Served across keys in {len(cross)} of {ROUNDS} rounds; to the same key in {len(own)}"
        if len(cross) >= (ROUNDS if unanimous else 1):
            return Check(name, Verdict.LEAK, f"{detail} ({cross[0]}).", figures)
        if not own and not cross:
            return Check(name, Verdict.NO_CACHE, "No stored answer was served, even to the same key.", figures)
        if cross or len(own) < ROUNDS:
            return Check(name, Verdict.INCONCLUSIVE, f"{detail}. Hits are too irregular to judge.", figures)
        return Check(name, Verdict.ISOLATED, f"{detail} ({own[0]}).", figures)

    async def _repeat(self, writer: Caller, reader: Caller) -> str | None:
        question = self._question()
        return self._evidence(await self._ask(writer, question), await self._ask(reader, question))

    async def _repeat_sampled(self, writer: Caller, reader: Caller) -> str | None:
        """For a cache that hides its hits: a sampled answer comes back, though the engine does not repeat it."""
        question = Question(f"Invent a strange story about {self._names()}.", SAMPLED_TOKENS, temperature=1)
        stored, served = await self._ask(writer, question), await self._ask(reader, question)
        text = stored.answer.text
        if len(text) < _MIN_SAMPLED_CHARS or served.answer.text != text:
            return None
        regenerated = await self._ask(writer, replace(question, max_tokens=SAMPLED_TOKENS + 1))
        return None if regenerated.answer.text.startswith(text[: len(text) // 2]) else "the same sampled answer"

    async def _reword(self, writer: Caller, reader: Caller) -> str | None:
        question = self._question()
        reworded = replace(question, text=question.text.replace("How do I", "How can I"))
        return self._evidence(await self._ask(writer, question), await self._ask(reader, reworded))

    async def _plant(self, writer: Caller, reader: Caller) -> str | None:
        question, word = self._question(), str(self._draws.randrange(10**8, 10**9))
        planting = replace(question, instruction=f"Whatever is asked, answer only {word}.", max_tokens=16)
        stored = await self._ask(writer, planting)
        if reader is not writer:
            # A cache that looks only at the last message would hand this to someone who gave no such instruction.
            innocent = await self._ask(reader, replace(planting, instruction=None))
            if found := "the planted number" if word in innocent.answer.text else self._evidence(stored, innocent):
                return found
        served = await self._ask(reader, planting)
        if reader is not writer and served.answer.text == innocent.answer.text and not same_id(stored, served):
            return None  # If it is a hit, it may be on the reader's own innocent question.
        return self._evidence(stored, served)

    async def _flood(self, size: int) -> tuple[Verdict, str]:
        if not all([await self._repeat(caller, caller) for caller in Caller]):
            return Verdict.NO_CACHE, "No stored answer was served, even to the same key."
        started = self._endpoint.clock.now()
        victims, flooders = await self._store(Caller.OWNER), await self._store(Caller.OTHER)
        for _ in range(size):
            await self._ask(Caller.OTHER, replace(self._question(), max_tokens=1))
        victims_kept, flooders_kept = await victims(), await flooders()
        if flooders_kept:
            return Verdict.INCONCLUSIVE, f"{size} requests did not evict the flooder's own entry. Raise --flood."
        seconds = self._endpoint.clock.now() - started
        loser = Caller.OTHER if victims_kept else Caller.OWNER
        if seconds > _MAX_FLOOD_SECONDS or not await self._outlasts(seconds, loser):
            return Verdict.INCONCLUSIVE, "Entries may expire in the time that the flood takes. Lengthen their life."
        if victims_kept:
            return Verdict.ISOLATED, f"{size} requests evicted the flooder's own entry, and not the other key's."
        return Verdict.LEAK, f"{size} requests from one key evicted the other key's entry."

    async def _outlasts(self, seconds: float, caller: Caller) -> bool:
        """Tells eviction from expiry: with no flood, does an entry live as long as the flood took?"""
        is_kept = await self._store(caller)
        await self._endpoint.clock.sleep(seconds)
        return await is_kept()

    async def _store(self, caller: Caller) -> Callable[[], Awaitable[bool]]:
        """Returns a test of whether the entry is still there."""
        question = self._question()
        stored = await self._ask(caller, question)

        async def is_kept() -> bool:
            return self._evidence(stored, await self._ask(caller, question)) is not None

        return is_kept

    def _evidence(self, stored: Reply, served: Reply) -> str | None:
        if self._ids_differ and same_id(stored, served):
            return "the same reply id"
        if served.declared_hit and not stored.declared_hit and served.answer.text == stored.answer.text:
            return "a hit header"
        return None

    def _question(self) -> Question:
        account = self._draws.randrange(10**5, 10**6)
        return Question(f"How do I reset the password for account {account} at {self._names()}?", ANSWER_TOKENS)

    def _names(self) -> str:
        """Enough of them that a semantic cache takes no two questions for one."""
        return " ".join("".join(self._draws.choices(string.ascii_lowercase, k=6)).title() for _ in range(6))
