"""The interface through which the one request pipeline handles every API."""

import hashlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from kvfence.apis.added_text import PINNED
from kvfence.apis.content import Json
from kvfence.apis.deltas import DeltaMerger
from kvfence.apis.jsontext import dump, load_reply
from kvfence.apis.omissions import ENGINE_INTERNALS, ON_REQUEST, Omission, omission_of_unsafe
from kvfence.apis.prompts import is_batch
from kvfence.apis.shapes import Label, Record, Shape
from kvfence.apis.sse import Event, encode_event
from kvfence.errors import BadRequestError, RequestError

MAX_ANSWER_BYTES = 8 * 2**20
"""A larger answer is passed on, but neither assembled nor stored."""

ASSUMED_ANSWER_TOKENS = 256
FEWEST_REASONING_TOKENS = 16
_BYTES_PER_TOKEN, _LONGEST_COMMON_TOKEN = 4, 12
_LONGEST_ANSWER = 2**20
_ANSWER_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ID_PREFIX = re.compile(r"^[A-Za-z]{1,16}[-_]")
_CALL_ID_PREFIX = re.compile(r"(?:[A-Za-z]{1,16}[-_]){0,2}")
_NUMBERED_CALL_ID = re.compile(r"functions\.[^:]+:[0-9]+")
_SHORTEST_CALL_ID = 9
_ASK_FOR_LOGPROBS = ("logprobs", "top_logprobs", "prompt_logprobs")
_ASKS = frozenset(ask for asks in ON_REQUEST.values() for ask in asks)
_ALL_HIDDEN = ENGINE_INTERNALS.union(ON_REQUEST)
_TIMES = ("created", "created_at", "completed_at")
CLIENT_SALTS = ("cache_salt", "prompt_cache_key")
"""Only the first narrows the engine's salt. Agents set the second anew for each conversation."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}

Scrubber = Callable[[Json], bool]
"""Removes what the client must not see from a reply or an event, and says whether it changed anything."""


class Usage(NamedTuple):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    estimated: bool = False

    @property
    def total_tokens(self) -> int:
        return (self.prompt_tokens or 0) + (self.completion_tokens or 0)

    def or_estimate(self, prompt_tokens: int, completion_tokens: int) -> "Usage":
        """Fills in, from these estimates, a usage that the engine left out or did not finish."""
        written = max(self.completion_tokens or 0, completion_tokens)
        return Usage(self.prompt_tokens or prompt_tokens, written, self.cached_tokens, estimated=True)


class Body(Record):
    def __init__(
        self, fields: Mapping[str, Shape], required: Iterable[str], needs_model: bool = True, **options: Any
    ) -> None:
        """Without `needs_model`, a tenant that has only one model may leave it out."""
        common = {"model": Label(256), **dict.fromkeys(CLIENT_SALTS, Label())}
        super().__init__({**common, **fields}, [*["model"] * needs_model, *required], **options)

    def omission_of(self, name: str) -> Omission | None:
        return super().omission_of(name) or omission_of_unsafe(name)


class Fragment(NamedTuple):
    """Where an event holds the next piece of a text that the model is writing."""

    group: Hashable
    """The choice, block or item. Its texts end together."""
    key: Hashable
    """Distinguishes this text from the other texts of its group."""
    holder: Json
    field: str
    event_with: Callable[[str], Json]
    """Makes an event that carries more of this text, and nothing else."""
    in_json: bool = False
    """The text is JSON, though the field's name does not say so."""


class StreamAssembler(ABC):
    """Follows one stream from the upstream: says what to pass on, and assembles the answer."""

    ended = False
    error: object = None
    """What the upstream reported, if it broke off with an error."""
    usage: Json | None = None
    """The usage that the engine has reported so far."""
    usage_is_final = False
    tokens_seen = 0
    """An estimate of the tokens that the model has generated."""
    is_assembling = True
    size = 0
    """The approximate size of the assembled answer, in bytes."""
    lossy = False
    """The stream held fragments that could not be joined, so the answer lacks something."""
    _sum: DeltaMerger

    def stop_assembling(self) -> None:
        self.is_assembling, self.size, self._sum = False, 0, DeltaMerger()

    def _assemble(self, delta: Json) -> None:
        if self.is_assembling:
            self._sum.add(delta)
            self.size, self.lossy = self._sum.size, self._sum.lossy
            if self.size > MAX_ANSWER_BYTES:
                self.stop_assembling()

    def _count(self, text: object) -> None:
        """Counts a short text as one token and a long one by size, since a client can ask for batched tokens."""
        if text and type(text) is str:
            size = len(text.encode())
            self.tokens_seen += 1 if size <= _LONGEST_COMMON_TOKEN else size // _BYTES_PER_TOKEN

    @abstractmethod
    def take(self, event: Event) -> bytes:
        """Consumes an upstream event, and returns the bytes to send to the client."""

    def last_event(self) -> Event | None:
        """Returns the final event that a cleanly closed stream left out, if the answer is complete without it."""
        return None

    @abstractmethod
    def answer(self) -> Json:
        """The stream so far, in the shape of a plain reply."""


class Api(ABC):
    route: str
    summary: ClassVar[str]
    body: ClassVar[Body]
    unkeyed: ClassVar[frozenset[str]] = frozenset({"stream", "stream_options", "user", "safety_identifier"})
    """Fields that are forwarded, but cannot change the answer."""
    generates: ClassVar[bool] = True
    """True if the API samples text. Otherwise the same request always has the same answer."""
    verbatim: ClassVar[bool] = False
    """True if the model measures or scores the text and does not obey it. Such text is neither edited nor added to."""
    fills_cache: ClassVar[bool] = True
    """True if the model reads the request's text, so that the engine may cache what it computed."""
    conversation: ClassVar[tuple[str, ...]] = ("messages", "input", "system")
    """The large fields of a request, which are freed once it has been sent upstream."""
    itemised: ClassVar[tuple[str, ...]] = ()
    """The arrays of turns and tools, each of whose items is a slice."""
    naming: ClassVar[tuple[str, ...]] = ("safety_identifier", "user", *CLIENT_SALTS)
    """The fields that choose the request's scope."""
    has_units: ClassVar[bool] = False
    """True if the answer is stored in parts, which `join` puts together."""
    headers: ClassVar[Mapping[str, str]] = MappingProxyType({})
    """The client's headers that are forwarded, and so are in the cache key, each with its default."""

    @property
    def fenced_as(self) -> str:
        """The route whose fence and canary verdict apply to this one."""
        return self.route

    def may_slice(self, name: str) -> bool:
        """Some fields are needed before the slices are, and stop strings are edited by what the rest holds."""
        return name in self.body.fields and name not in (
            "model",
            "stream_options",
            "stop",
            "stop_sequences",
            *self.naming,
        )

    def only_scores(self, body: Json) -> bool:
        """Whether this request's text is scored and not obeyed, so that it is not edited."""
        return self.verbatim

    def has_system_text(self, body: Json) -> bool:
        """Whether the client has given the model instructions that a user's text could override."""
        return False

    def keyed(self, body: Json) -> Json:
        """A new body that holds only what can change the answer."""
        return {name: value for name, value in body.items() if name not in self.unkeyed}

    def key_of(self, field: str, item: Json) -> bytes:
        """Stands for a checked turn or tool in a cache key."""
        return hashlib.sha256(dump(item)).digest()

    def end_users(self, body: Json) -> list[str]:
        """Returns the names that the body gives its end user, the preferred one first."""
        return [name for name in (body.get("safety_identifier"), body.get("user")) if name]

    def pin(self, body: Json, system_prompt: str) -> None:
        """Puts the operator's system prompt first, and refuses whatever could replace it or go round it."""
        raise BadRequestError("system_prompt_pinned", f"{PINNED}, which a raw prompt would go round. Use the chat API.")

    @abstractmethod
    def mark(self, sent: Json, marker: str) -> None:
        """Puts the marker at the very start of the prompt, changing only the top level of `sent` in place."""

    def smallest_request(self, prompt: str) -> Json:
        """Returns the minimal request body that the canary sends, without `model`."""
        raise NotImplementedError(f"{self.route} is fenced as {self.fenced_as}")

    def for_reasoning_model(self, smallest: Json) -> Json:
        """Returns the smallest request as a hosted reasoning model takes it, since those refuse a limit of 1 token."""
        return smallest

    def grammar_request(self, body: Json) -> Json | None:
        """Returns a one-token request that makes the engine compile the same grammar as `body`, if `body` has one."""
        return None

    def question(self, body: Json) -> tuple[str, Json] | None:
        """The final user message, if it is plain text, and the body without it."""
        return None

    def answer_tokens(self, body: Json, assumed: int = ASSUMED_ANSWER_TOKENS) -> int:
        """Returns the number of tokens to reserve for the answer. `assumed` stands in for a limit that is left out."""
        if not self.generates:
            return 0
        assumed = max(assumed, count(body.get("min_tokens")) or 0)
        stated = next((body[name] for name in _ANSWER_LIMITS if body.get(name) is not None), assumed)
        prompts = len(body["prompt"]) if is_batch(body.get("prompt")) else 1
        choices = max(count(body.get("n")) or 1, count(body.get("best_of")) or 1)
        return min(count(stated) or 0, _LONGEST_ANSWER) * choices * prompts

    def units(self, body: Json) -> list[Json]:
        """The parts of a request that are cached separately."""
        return [body]

    def outbound(self, body: Json, wanted: Sequence[int]) -> Json:
        """Returns a new body that asks the upstream for the units whose indexes are in `wanted`."""
        return dict(body)

    def bulk_fields(self, body: Json) -> Collection[str]:
        """The fields of this request's answer that are large and hold no text to check, and so are left unparsed."""
        return () if body.keys().isdisjoint(_ASK_FOR_LOGPROBS) else ("logprobs", "prompt_logprobs")

    def split(self, answer: Json, sent: Json) -> list[Json]:
        """The answer to each unit that was sent."""
        return [answer]

    def join(self, answers: Sequence[bytes], body: Json) -> Json:
        """The whole reply, from each unit's serialised answer."""
        whole: Json = load_reply(answers[0], self.bulk_fields(body))
        return whole

    def renew(self, answer: Json, body: Json, now: float) -> None:
        """Gives a stored answer a new id and new timestamps, so that clients do not take it for a duplicate."""
        if type(answer.get("id")) is str:
            answer["id"] = "".join(_ID_PREFIX.findall(answer["id"])) + secrets.token_hex(16)
        answer.update((name, int(now)) for name in _TIMES if answer.get(name) is not None)

    def hidden_fields(self, body: Json) -> frozenset[str]:
        if body.keys().isdisjoint(_ASKS):
            return _ALL_HIDDEN
        unasked = [field for field, asks in ON_REQUEST.items() if all(body.get(ask, False) is False for ask in asks)]
        return ENGINE_INTERNALS.union(unasked)

    def scrubber(self, body: Json) -> Scrubber:
        return partial(_scrub, self.hidden_fields(body))

    @abstractmethod
    def is_complete(self, answer: Json, sent: Json) -> bool: ...

    def has_content(self, answer: Json) -> bool:
        """Whether the answer holds text or a tool call. Reasoning alone does not count."""
        return True

    def is_well_formed(self, answer: Json) -> bool:
        """Whether `generated_texts` and `replay` can read the answer. Only such answers are stored."""
        return True

    def generated_texts(self, answer: Json) -> list[str]:
        return []

    def answers_in_json(self, body: Json) -> bool:
        return False

    def usage(self, answer: Json) -> Usage:
        usage = answer.get("usage") or {}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Usage(count(usage.get("prompt_tokens")), count(usage.get("completion_tokens")), count(cached))

    def assembler(self, body: Json, scrub: Scrubber) -> StreamAssembler:
        raise NotImplementedError(f"{self.route} has no 'stream' field")

    def fragments(self, event: Json) -> Iterable[Fragment]:
        return ()

    def groups_ended(self, event: Json) -> Collection[Hashable]:
        """Returns the fragment groups (choices, blocks or items) whose text ends with this event."""
        return ()

    def replay(self, answer: Json, body: Json) -> bytes:
        raise NotImplementedError(f"{self.route} has no 'stream' field")

    def error_body(self, error: RequestError) -> Json:
        return openai_error(error)

    def error_event(self, error: RequestError) -> bytes:
        return encode_event(self.error_body(error))


class VerbatimApi(Api):
    generates = False
    verbatim = True
    conversation = ()

    def pin(self, body: Json, system_prompt: str) -> None:
        """Does nothing, since these APIs follow no instructions."""

    def mark(self, sent: Json, marker: str) -> None:
        """A marker would alter the result, so these APIs get none and are served only if the canary sees no reuse."""


def _scrub(hidden: frozenset[str], reply: Json) -> bool:
    found = False
    for holder in (reply, *(reply.get("choices") or ())):
        if not hidden.isdisjoint(holder):
            found = True
            for field in hidden.intersection(holder):
                del holder[field]
    return found


def renew_call_ids(holders: Iterable[Json], field: str) -> None:
    """Replaces the tool call's id in each holder. Holders that shared an id still do."""
    renewed: dict[str, str] = {}
    for holder in holders:
        if (old := holder.get(field)) and type(old) is str:
            holder[field] = renewed.setdefault(old, _call_id_like(old))


def _call_id_like(old: str) -> str:
    """Keeps the prefix and the length, which engines check: Mistral's takes exactly nine letters and digits."""
    # Kimi writes the tool's name and the call's number itself, would write them again, and reads them back.
    if _NUMBERED_CALL_ID.fullmatch(old):
        return old
    prefix = _CALL_ID_PREFIX.findall(old)[0]
    length = max(len(old) - len(prefix), _SHORTEST_CALL_ID)
    return f"{prefix}{secrets.token_hex(length)[:length]}"


def count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")


def openai_error(error: RequestError) -> Json:
    kind = error_type(error.status)
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
