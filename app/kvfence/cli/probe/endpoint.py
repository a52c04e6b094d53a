"""Sends one request at a time to the endpoint under test, and times it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from enum import Enum
from typing import Any

import httpx
import orjson

from kvfence.cli.probe.api import ChatApi, ProbeAnswer, ProbeApi, ProbeQuestion, declares_hit
from kvfence.errors import KvfenceError

CONNECT_SECONDS = 10
REPLY_SECONDS = 300
MAX_REPLY_BYTES = 16 * 2**20
MAX_ATTEMPTS = 8
MAX_PAUSE_SECONDS = 300
_MAX_QUOTED_CHARS = 200


class ProbeError(KvfenceError):
    """The probe cannot run. The message is one line, and holds no key."""


class RefusedError(ProbeError):
    """The endpoint answered with an error. `said` holds the HTTP status and the endpoint's message."""

    def __init__(self, message: str, said: str, status: int) -> None:
        super().__init__(message)
        self.said = said
        self.status = status


class KeyHolder(Enum):
    OWNER = "--key"
    OTHER = "--other-key"


@dataclass(frozen=True)
class Target:
    url: str
    key: str | None = field(default=None, repr=False)
    other_key: str | None = field(default=None, repr=False)
    model: str | None = None
    api: ProbeApi = field(default_factory=ChatApi)


@dataclass(frozen=True)
class ProbeClock:
    now: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep


@dataclass(frozen=True)
class TimedReply:
    answer: ProbeAnswer
    seconds: float
    declared_hit: bool


class Endpoint:
    def __init__(
        self, target: Target, http: httpx.AsyncClient, clock: ProbeClock, on_reply: Callable[[], None]
    ) -> None:
        self._keys = _keys_of(target)
        self.url = _base_url(target)
        self.model = target.model or ""
        self.clock = clock
        self.requests = 0
        self.api = target.api
        self._http = http
        self._on_reply = on_reply

    async def choose_model(self) -> None:
        if self.model:
            return
        content, _, _ = await self._call(KeyHolder.OWNER, "/v1/models", None)
        try:
            self.model = str(_parsed(content)["data"][0]["id"])
        except (LookupError, TypeError):
            raise ProbeError(f"{self.url}/v1/models lists no model. Name one with --model.") from None

    async def ask(self, caller: KeyHolder, question: ProbeQuestion) -> TimedReply:
        request = self.api.body(self.model, question)
        if question.opening:
            request = question.opening.followed_by(request, question.text)
        content, headers, seconds = await self._call(caller, self.api.route, request)
        try:
            answer = self.api.answer(_parsed(content))
        except (LookupError, TypeError, AttributeError):
            raise ProbeError(f"{self.url}{self.api.route} did not send a completion. Check --url.") from None
        self.requests += 1
        self._on_reply()
        return TimedReply(answer, seconds, declares_hit(headers))

    async def stream(self, caller: KeyHolder, question: ProbeQuestion) -> tuple[bytes, bool]:
        """Returns the whole of a streamed reply, and whether it came compressed."""
        request = self.api.body(self.model, question) | {"stream": True}
        content, headers, _ = await self._call(caller, self.api.route, request)
        self.requests += 1
        self._on_reply()
        return content, headers.get("content-encoding", "identity") != "identity"

    def quoted(self, text: str) -> str:
        """Returns the endpoint's text as one short, printable line with the keys redacted."""
        for key in sorted(filter(None, self._keys.values()), key=len, reverse=True):
            text = text.replace(key, "[key]")
        return "".join(filter(str.isprintable, " ".join(text.split())))[:_MAX_QUOTED_CHARS]

    async def _call(self, caller: KeyHolder, route: str, payload: object) -> tuple[bytes, httpx.Headers, float]:
        for attempt in range(MAX_ATTEMPTS):
            started = self.clock.now()
            response, content = await self._send(caller, route, payload)
            seconds = self.clock.now() - started
            if response.status_code == 200:
                return content, response.headers, seconds
            pause = _retry_after(response.headers.get("retry-after", ""), default=2**attempt)
            if response.status_code != 429 or pause > MAX_PAUSE_SECONDS or attempt == MAX_ATTEMPTS - 1:
                break
            await self.clock.sleep(pause)
        raise self._refusal(caller, route, response.status_code, _parsed(content))

    async def _send(self, caller: KeyHolder, route: str, payload: object) -> tuple[httpx.Response, bytes]:
        method, headers = "POST" if payload else "GET", self.api.headers(self._keys[caller])
        content = bytearray()
        try:
            async with (
                asyncio.timeout(REPLY_SECONDS),
                self._http.stream(method, self.url + route, headers=headers, json=payload) as response,
            ):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise ProbeError(f"{self.url}{route} sent over {MAX_REPLY_BYTES >> 20} MiB. Check --url.")
        except (httpx.HTTPError, TimeoutError) as error:
            cause = self.quoted(str(error)) or "no reply in time"
            raise ProbeError(f"Cannot reach {self.url} ({cause}). Check --url, and that the server is up.") from None
        return response, bytes(content)

    def _refusal(self, caller: KeyHolder, route: str, status: int, body: Any) -> RefusedError:
        error = body.get("error", body) if isinstance(body, dict) else None
        message = self.quoted(str((error.get("message") if isinstance(error, dict) else error) or ""))
        said = f"HTTP {status}: {message}" if message else f"HTTP {status}"
        return RefusedError(self._explanation(caller, route, status, said), said, status)

    def _explanation(self, caller: KeyHolder, route: str, status: int, said: str) -> str:
        if status in (401, 403) and not self._keys[caller]:
            return f"{self.url} wants a key ({said}). Give --key and --other-key."
        if status in (401, 403):
            return f"{self.url} refused {caller.value} ({said}). Check the key, and what it may use."
        if status in (400, 404) and "model" in said.lower() and "length" not in said.lower():
            return f"{self.url} refused the model '{self.quoted(self.model)}' ({said}). Check --model."
        if status == 429:
            return f"{self.url} keeps limiting {caller.value} ({said}). Raise its limit, or try later."
        return f"{self.url}{route} failed ({said})."


def _keys_of(target: Target) -> dict[KeyHolder, str | None]:
    given = {KeyHolder.OWNER: target.key, KeyHolder.OTHER: target.other_key}
    keys = {caller: (key or "").strip() or None for caller, key in given.items()}
    if any(keys.values()) and not all(keys.values()):
        raise ProbeError("Give both --key and --other-key, from two tenants; or neither, for a bare engine.")
    for caller, key in keys.items():
        if key and not (key.isascii() and key.isprintable()):
            raise ProbeError(f"{caller.value} has a character that a header cannot carry. Copy the key again.")
    return keys


def _base_url(target: Target) -> str:
    text = target.url.strip()
    try:
        url = httpx.URL(text)
        valid = url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) in range(2**16)
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    # A password or a query could hold a secret, and the URL goes into the report.
    if not valid or url.userinfo or url.query or url.fragment:
        raise ProbeError("--url must be a URL such as http://127.0.0.1:8080, with no password or query.")
    return text.rstrip("/").removesuffix(target.api.route).removesuffix("/v1")


def _parsed(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return None


def _retry_after(value: str, default: float) -> float:
    try:
        return max(0, float(value))
    except ValueError:
        try:
            return max(0, parsedate_to_datetime(value).timestamp() - time.time())
        except (ValueError, OverflowError):
            return default
