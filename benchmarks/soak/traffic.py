"""What the tenants send, and whether what comes back is right."""

import asyncio
import json
from dataclasses import dataclass

from benchmarks.soak.engine import COMPLETIONS, EMBEDDINGS, right_answer
from tests.support.gateway import CHAT, chat, key_of

TENANTS = [f"tenant-{number}" for number in range(50)]
THROTTLED = TENANTS[0]
HOSTILE = "hostile"
CACHE = "/v1/cache"


class WrongReplyError(Exception):
    pass


@dataclass(frozen=True)
class Request:
    tenant: str
    path: str
    body: dict | None = None
    patience: float | None = None
    """The seconds after which the client hangs up."""


def any_request(random):
    """All tenants draw on the same few prompts, so that an answer that crossed over would be served."""
    tenant = random.choice(TENANTS)
    if random.random() < 0.005:
        return Request(tenant, CACHE)

    def prompt():
        return f"Question {random.randrange(3) if random.random() < 0.75 else random.randrange(10**9)}"

    path = random.choice([CHAT, CHAT, COMPLETIONS, EMBEDDINGS])
    if path == EMBEDDINGS:
        body = {"model": "m", "input": [prompt() for _ in range(random.randint(1, 3))]}
    else:
        body = chat(prompt()) if path == CHAT else {"model": "m", "prompt": prompt(), "temperature": 0}
        body |= {"max_tokens": random.choice([16, 32]), "stream": random.random() < 0.4}
    return Request(tenant, path, body, random.uniform(0, 0.05) if random.random() < 0.05 else None)


async def outcome_of(http, url, request, failed):
    """Names how the request ended, or raises if that is not a way in which it may."""
    method, headers = "DELETE" if request.path == CACHE else "POST", {"api-key": key_of(request.tenant)}
    try:
        async with (
            asyncio.timeout(request.patience) as patience,
            http.request(method, url + request.path, json=request.body, headers=headers) as reply,
        ):
            text = await reply.text()
    except TimeoutError:
        if patience.expired():
            return "hung up"
        raise
    return judge(request, reply.status, reply.headers, text, failed)


def judge(request, status, headers, text, failed):
    if request.path == CACHE and status in (200, 503):
        return "erased" if status == 200 else "erase refused"
    if status == 429 and request.tenant in (THROTTLED, HOSTILE):
        return "over its limit"
    meant_to_fail = headers.get("x-request-id") in failed
    if status == 502 and meant_to_fail:
        return "upstream error"
    if status != 200:
        raise WrongReplyError(f"status {status}: {text[:200]}")
    right = right_answer(request.tenant, request.path, request.body)
    answer, is_whole = _streamed(text) if request.body.get("stream") else (_plain(json.loads(text)), True)
    if not is_whole and meant_to_fail and right.startswith(answer):
        return "upstream error"
    if answer != right or not is_whole:
        raise WrongReplyError(f"wrong answer: {text[:200]}")
    return "hit" if "hit" in headers["cache-status"] or "collapsed" in headers["cache-status"] else "miss"


def _plain(reply):
    if "data" in reply:
        return [item["embedding"] for item in reply["data"]]
    return _text_of(reply["choices"][0])


def _streamed(text):
    """The text, and whether it came without an error. A stream that merely stops is wrong."""
    payloads = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    events = [json.loads(payload) for payload in payloads if payload != "[DONE]"]
    broke = "error" in events[-1]
    if not broke and payloads[-1] != "[DONE]":
        raise WrongReplyError("a stream ended with neither [DONE] nor an error")
    return "".join(_text_of(choice) for event in events for choice in event.get("choices", [])), not broke


def _text_of(choice):
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
