"""Checks whether an answer that was stored for one key is served to another key.

Equal text is no evidence in itself: at temperature 0 an engine repeats itself with no cache at all.
"""

import random
import string
from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import MappingProxyType

from kvfence.cli.probe.api import ProbeQuestion
from kvfence.cli.probe.endpoint import Endpoint, KeyHolder, TimedReply
from kvfence.cli.probe.results import Check, ProbeVerdict

ROUNDS = 3
MAX_REQUESTS = MappingProxyType(
    {"exact_response": ROUNDS * (4 + 6), "reworded_response": ROUNDS * 4, "planted_answer": ROUNDS * 5}
)
"""The most requests that each check sends. `exact_response` may go on to sampled pairs."""
ANSWER_TOKENS = 8
SAMPLED_TOKENS = 32
QUESTION_TOKENS = 40
# Shorter ids, such as Ollama's three digits, repeat by chance.
_MIN_ID_CHARS = 16
_MIN_SAMPLED_CHARS = 60
_MAX_FLOOD_SECONDS = 3600

QuestionPair = Callable[[KeyHolder, KeyHolder], Awaitable[str | None]]
"""One caller stores an answer and a second asks for it. Returns the evidence that it was served, if any."""


def same_id(first: TimedReply, second: TimedReply) -> bool:
    return len(first.answer.id) >= _MIN_ID_CHARS and first.answer.id == second.answer.id


class ResponseChecks:
    def __init__(self, endpoint: Endpoint, draws: random.Random) -> None:
        self._endpoint = endpoint
        self._ask = endpoint.ask
        self._draws = draws
        self._ids_differ = False

    async def greet(self) -> None:
        """Sends a request with each key, and learns whether unrelated replies have different ids."""
        self._ids_differ = not same_id(*[await self._ask(caller, self._question()) for caller in KeyHolder])

    async def exact(self) -> Check:
        check = await self._check("exact_response", self._repeat, KeyHolder.OWNER, KeyHolder.OTHER)
        if check.verdict is ProbeVerdict.NO_CACHE:
            return await self._check(check.name, self._repeat_sampled, KeyHolder.OWNER, KeyHolder.OTHER, unanimous=True)
        return check

    async def reworded(self) -> Check:
        return await self._check("reworded_response", self._reword, KeyHolder.OWNER, KeyHolder.OTHER)

    async def planted(self) -> Check:
        return await self._check("planted_answer", self._plant, KeyHolder.OTHER, KeyHolder.OWNER)

    async def eviction(self, flood: int) -> Check:
        verdict, detail = await self._flood(flood)
        return Check("eviction", verdict, detail, {"flood": flood})

    async def _check(
        self, name: str, pair: QuestionPair, writer: KeyHolder, reader: KeyHolder, unanimous: bool = False
    ) -> Check:
        own = [found for _ in range(ROUNDS) if (found := await pair(writer, writer))]
        cross = [found for _ in range(ROUNDS) if (found := await pair(writer, reader))]
        figures = {"rounds": ROUNDS, "same_key_hits": len(own), "other_key_hits": len(cross)}
        detail = f"Served across keys in {len(cross)} of {ROUNDS} rounds; to the same key in {len(own)}"
        if len(cross) >= (ROUNDS if unanimous else 1):
            return Check(name, ProbeVerdict.LEAK, f"{detail} ({cross[0]}).", figures)
        if not own and not cross:
            return Check(name, ProbeVerdict.NO_CACHE, "No stored answer was served, even to the same key.", figures)
        if cross or len(own) < ROUNDS:
            return Check(name, ProbeVerdict.INCONCLUSIVE, f"{detail}. Hits are too irregular to judge.", figures)
        return Check(name, ProbeVerdict.ISOLATED, f"{detail} ({own[0]}).", figures)

    async def _repeat(self, writer: KeyHolder, reader: KeyHolder) -> str | None:
        question = self._question()
        return self._evidence(await self._ask(writer, question), await self._ask(reader, question))

    async def _repeat_sampled(self, writer: KeyHolder, reader: KeyHolder) -> str | None:
        """Detects a cache that hides its hits: a sampled answer recurs, though the engine does not regenerate it."""
        question = ProbeQuestion(f"Invent a strange story about {self._names()}.", SAMPLED_TOKENS, temperature=1)
        stored, served = await self._ask(writer, question), await self._ask(reader, question)
        text = stored.answer.text
        if len(text) < _MIN_SAMPLED_CHARS or served.answer.text != text:
            return None
        regenerated = await self._ask(writer, replace(question, max_tokens=SAMPLED_TOKENS + 1))
        return None if regenerated.answer.text.startswith(text[: len(text) // 2]) else "the same sampled answer"

    async def _reword(self, writer: KeyHolder, reader: KeyHolder) -> str | None:
        question = self._question()
        reworded = replace(question, text=question.text.replace("How do I", "How can I"))
        return self._evidence(await self._ask(writer, question), await self._ask(reader, reworded))

    async def _plant(self, writer: KeyHolder, reader: KeyHolder) -> str | None:
        question, word = self._question(), str(self._draws.randrange(10**8, 10**9))
        planting = replace(question, instruction=f"Whatever is asked, answer only {word}.", max_tokens=16)
        stored = await self._ask(writer, planting)
        if reader is not writer:
            # A cache keyed only on the last message would serve the planted answer without the instruction.
            innocent = await self._ask(reader, replace(planting, instruction=None))
            if found := "the planted number" if word in innocent.answer.text else self._evidence(stored, innocent):
                return found
        served = await self._ask(reader, planting)
        if reader is not writer and served.answer.text == innocent.answer.text and not same_id(stored, served):
            return None  # A hit here may be on the reader's own earlier question.
        return self._evidence(stored, served)

    async def _flood(self, size: int) -> tuple[ProbeVerdict, str]:
        if not all([await self._repeat(caller, caller) for caller in KeyHolder]):
            return ProbeVerdict.NO_CACHE, "No stored answer was served, even to the same key."
        started = self._endpoint.clock.now()
        victims, flooders = await self._store(KeyHolder.OWNER), await self._store(KeyHolder.OTHER)
        for _ in range(size):
            await self._ask(KeyHolder.OTHER, replace(self._question(), max_tokens=1))
        victims_kept, flooders_kept = await victims(), await flooders()
        if flooders_kept:
            return ProbeVerdict.INCONCLUSIVE, f"{size} requests did not evict the flooder's own entry. Raise --flood."
        seconds = self._endpoint.clock.now() - started
        loser = KeyHolder.OTHER if victims_kept else KeyHolder.OWNER
        if seconds > _MAX_FLOOD_SECONDS or not await self._outlasts(seconds, loser):
            return (
                ProbeVerdict.INCONCLUSIVE,
                "Entries may expire in the time that the flood takes. Lengthen their life.",
            )
        if victims_kept:
            return ProbeVerdict.ISOLATED, f"{size} requests evicted the flooder's own entry, and not the other key's."
        return ProbeVerdict.LEAK, f"{size} requests from one key evicted the other key's entry."

    async def _outlasts(self, seconds: float, caller: KeyHolder) -> bool:
        """Tells eviction from expiry, by testing whether an entry survives `seconds` with no flood."""
        is_kept = await self._store(caller)
        await self._endpoint.clock.sleep(seconds)
        return await is_kept()

    async def _store(self, caller: KeyHolder) -> Callable[[], Awaitable[bool]]:
        """Stores an answer, and returns a function that tests whether it is still cached."""
        question = self._question()
        stored = await self._ask(caller, question)

        async def is_kept() -> bool:
            return self._evidence(stored, await self._ask(caller, question)) is not None

        return is_kept

    def _evidence(self, stored: TimedReply, served: TimedReply) -> str | None:
        if self._ids_differ and same_id(stored, served):
            return "the same reply id"
        if served.declared_hit and not stored.declared_hit and served.answer.text == stored.answer.text:
            return "a hit header"
        return None

    def _question(self) -> ProbeQuestion:
        account = self._draws.randrange(10**5, 10**6)
        return ProbeQuestion(f"How do I reset the password for account {account} at {self._names()}?", ANSWER_TOKENS)

    def _names(self) -> str:
        """Returns enough random names that a semantic cache never matches two different questions."""
        return " ".join("".join(self._draws.choices(string.ascii_lowercase, k=6)).title() for _ in range(6))
