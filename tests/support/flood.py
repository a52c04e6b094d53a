"""A tenant of a real engine, who sends prompts of a given length."""

import asyncio
import random
import time
from typing import NamedTuple

from kvfence.cli.probe.trial import letters
from tests.support.gateway import CHAT, key_of


def new_prompt(tokens):
    return letters(random.Random(), tokens)


class Answered(NamedTuple):
    text: str
    cached_tokens: int
    total_tokens: int
    seconds: float


class Tenant:
    def __init__(self, http, url, model, name):
        self._http, self._url, self.model = http, url, model
        self._headers = {"x-api-key": key_of(name), "cache-control": "no-cache, no-store"}

    async def ask(self, prompt, max_tokens=1, **fields):
        messages, began = [{"role": "user", "content": prompt}], time.perf_counter()
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
        reply = await self._http.post(self._url + CHAT, json=body, headers=self._headers, timeout=900)
        assert reply.status_code == 200, reply.text
        text, usage = reply.json()["choices"][0]["message"]["content"], reply.json()["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Answered(text, cached, usage["total_tokens"], time.perf_counter() - began)

    async def flood(self, prompts, tokens, at_once=1):
        async def keep_sending(count):
            for _ in range(count):
                await self.ask(new_prompt(tokens))

        await asyncio.gather(*(keep_sending(prompts // at_once) for _ in range(at_once)))
