"""Shapes the request of a public prefix. It may be unchecked yet, so whatever is malformed is left for the check."""

from typing import Any

from kvfence.apis.base import Api
from kvfence.apis.content import Json

_ABOUT_THE_ANSWER = frozenset(
    {"max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "best_of", "echo"}
    | {"prompt_logprobs"}
)
_FILLER = "a"


def one_token_request(api: Api, body: Json) -> Json:
    """Returns a request with the same prompt, for one token and unstreamed. Many templates need a user's turn."""
    left_out = _ABOUT_THE_ANSWER | api.unkeyed
    request = {name: value for name, value in body.items() if name not in left_out}
    smallest = api.smallest_request(_FILLER)
    request |= {name: value for name, value in smallest.items() if name in _ABOUT_THE_ANSWER}
    # A budget must be below max_tokens, and is no part of the prompt.
    if type(thinking := request.get("thinking")) is dict and thinking.get("type") == "enabled":
        request["thinking"] = {"type": "adaptive"}
    if api.itemised and type(turns := request.get(api.itemised[0]) or []) is list and not any(map(_is_users, turns)):
        request[api.itemised[0]] = [*turns, {"role": "user", "content": _FILLER}]
    return request


def followed_by(api: Api, request: Json, text: str) -> Json:
    """Adds a user's text to the end of a checked request. Some templates refuse two user turns in a row."""
    field = api.itemised[0] if api.itemised else "prompt"
    said = request[field]
    if type(said) is str:
        return {**request, field: f"{said} {text}"}
    if not api.itemised:
        return {**request, field: [*said, *text.replace(" ", "").encode()]}
    if not _is_users(last := said[-1]):
        return {**request, field: [*said, {"role": "user", "content": text}]}
    content, part = last.get("content") or "", {"type": "input_text" if field == "input" else "text", "text": text}
    longer = f"{content} {text}" if type(content) is str else [*content, part]
    return {**request, field: [*said[:-1], {**last, "content": longer}]}


def _is_users(turn: Any) -> bool:
    return type(turn) is dict and turn.get("role") == "user"
