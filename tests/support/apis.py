"""For each API, how to ask it something."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.support.gateway import chat, sampled
from tests.support.upstream import completion


@dataclass(frozen=True)
class Case:
    ask: Callable
    saying: Callable | None = None
    """An upstream's reply that holds the text, if the API generates any."""
    user: Callable | None = lambda name: {"user": name}
    templated: bool = True


def response(*output, **fields):
    usage = {"input_tokens": 9, "output_tokens": 4, "total_tokens": 13}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    return {**head, "output": list(output), "usage": usage, "instructions": None, "tools": [], **fields}


def output_message(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}


def message(*content, stop_reason="end_turn"):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "stop_sequence": None}
    return {
        **head,
        "content": list(content),
        "stop_reason": stop_reason,
        "usage": {"input_tokens": 9, "output_tokens": 4},
    }


CASES = {
    "/v1/chat/completions": Case(chat, completion),
    "/v1/completions": Case(
        lambda text: {"model": "m", "prompt": text, "temperature": 0},
        lambda text: completion(choices=[{"index": 0, "text": text, "finish_reason": "stop"}]),
        templated=False,
    ),
    "/v1/embeddings": Case(lambda text: {"model": "m", "input": text}, templated=False),
    "/v1/responses": Case(
        lambda text: {"model": "m", "input": text, "temperature": 0}, lambda text: response(output_message(text))
    ),
    "/v1/messages": Case(
        lambda text: chat(text, max_tokens=64),
        lambda text: message({"type": "text", "text": text}),
        lambda name: {"metadata": {"user_id": name}},
    ),
    "/v1/messages/count_tokens": Case(sampled, user=None),
    "/tokenize": Case(sampled, user=None, templated=False),
    "/detokenize": Case(lambda text: {"model": "m", "tokens": list(text.encode())}, user=None, templated=False),
    **dict.fromkeys(
        ["/v1/rerank", "/v2/rerank", "/rerank"],
        Case(lambda text: {"model": "m", "query": "q", "documents": [text]}, templated=False),
    ),
    **dict.fromkeys(
        ["/v1/score", "/score"], Case(lambda text: {"model": "m", "text_1": "q", "text_2": [text]}, templated=False)
    ),
}
