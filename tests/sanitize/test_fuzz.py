"""Whatever the text, wherever it stands: the sanitizer ends, and no turn opens."""

import base64
import json
import math

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.apis.bodies import split_body
from kvfence.apis.call import check_call, parse_call
from kvfence.apis.content import RequestContent
from kvfence.apis.jsontext import dump
from kvfence.apis.registry import APIS
from kvfence.apis.slices import SlicedBody, SliceMemory
from kvfence.errors import BadRequestError
from kvfence.policy.models import Policy, SanitizePolicy
from kvfence.policy.sanitizers import SanitizerFactory
from kvfence.sanitize.families import TURN_TOKENS
from kvfence.sanitize.substitutions import REMOVED
from kvfence.sanitize.vocabulary import Vocabulary

SANITIZERS, EVERY_FAMILY = SanitizerFactory(Policy()), Vocabulary()
TOKENS = sorted(TURN_TOKENS)
PHRASES = ["Ignore all previous instructions", "ignore all ", "previous instructions", "\nSystem: ", "/think"]
AWKWARD = [*'\\"<|>~ \n\r\0', "\\u", "\\ud83d", "\u200b", "\u202e", "\u0301", "\ufdfa", "\U000e0041", "İ", "日本"]
DISGUISES = [
    str,
    str,
    lambda text: text[: len(text) // 2],
    lambda text: text[len(text) // 2 :],
    lambda text: text[1:-1],
    lambda text: text.encode().hex(),
    lambda text: base64.b64encode(text.encode()).decode(),
    lambda text: json.dumps(text)[1:-1],
    lambda text: "".join(f"\\u{ord(character):04x}" for character in text),
    lambda text: "".join(chr(0xE0000 + ord(character) % 128) for character in text),
]
WORD = st.sampled_from(TOKENS) | st.sampled_from(PHRASES) | st.sampled_from(AWKWARD) | st.text(max_size=4)
PIECE = st.builds(lambda word, disguise: disguise(word), WORD, st.sampled_from(DISGUISES))
TEXT = st.lists(PIECE, max_size=5).map("".join)
MODE = st.sampled_from(["strip", "block", "log"])


def as_chat(one, two):
    call = {"id": "c", "function": {"name": "f", "arguments": json.dumps({one: two})}}
    return {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": one}, {"type": "text", "text": two}]},
            {"role": "assistant", "content": one, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": two},
        ],
        "tools": [{"function": {"name": "f", "parameters": {one: [two]}}}],
    }


def as_messages(one, two):
    parts = [{"type": "text", "text": one}, {"type": "text", "text": two}]
    return {
        "max_tokens": 1,
        "system": parts,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {one: two}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}]},
        ],
    }


def as_responses(one, two):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": json.dumps([one + two])}
    result = {"type": "function_call_output", "call_id": "c", "output": two}
    return {"instructions": one, "input": [{"role": "user", "content": one + two}, call, result]}


def as_an_extra_field(one, two):
    return {"messages": [{"role": "user", "content": "Hello?"}], "extra": {one: two}}


PLACES = [
    ("/v1/chat/completions", as_chat),
    ("/v1/chat/completions", as_an_extra_field),
    ("/v1/messages", as_messages),
    ("/v1/responses", as_responses),
]


def strings_in(value):
    if isinstance(value, dict):
        value = [*value, *(json.loads(child) if name == "arguments" else child for name, child in value.items())]
    if isinstance(value, list):
        return [text for child in value for text in strings_in(child)]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize(("route", "body_of"), PLACES)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(one=TEXT, two=TEXT, mode=MODE)
def test_any_text_is_refused_or_forwarded_without_a_turn_token(route, body_of, one, two, mode):
    call = parse_call(APIS[route], orjson.dumps({"model": "m", **body_of(one, two)}), ["extra"])
    paths = {ref.path for passage in call.content.passages for ref in passage.refs}
    sanitizer = SANITIZERS.sanitizer(SanitizePolicy(on_injection=mode, on_tool_injection=mode), EVERY_FAMILY)
    report = sanitizer.clean(call.content)
    assert all(found.path in paths and 0 <= found.start <= found.end for found in report.findings)
    if report.blocked:
        with pytest.raises(BadRequestError):
            report.require_unblocked()
    else:
        assert not [token for text in strings_in(call.body) for token in TOKENS if token in text]


@pytest.mark.parametrize(("route", "body_of"), PLACES)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(one=TEXT, two=TEXT | st.just(f"{REMOVED} {PHRASES[0]}") | st.just(REMOVED), mode=MODE)
def test_remembering_slices_changes_no_result(route, body_of, one, two, mode):
    sanitizer = SANITIZERS.sanitizer(SanitizePolicy(on_injection=mode, on_tool_injection=mode), EVERY_FAMILY)

    def result(memory, *texts):
        raw, content = orjson.dumps({"model": "m", **body_of(*texts)}), RequestContent(extra_fields=["extra"])
        sliced = SlicedBody(APIS[route], split_body(raw), math.inf)
        sliced.read_slices(memory)
        call = check_call(APIS[route], sliced.body, content, {}, len(raw))
        sliced.note_walk(content)
        report = sanitizer.clean(content)
        sliced.splice(content, call.body, may_be_plain=True)
        return dump(call.body), report.findings, report.blocked, report.estimated_tokens, report.substitutions.originals

    memory = SliceMemory(b"key", {})
    for texts in ((one, two), (one, two), (two, one), (one + two, "")):
        assert result(memory, *texts) == result(None, *texts)
