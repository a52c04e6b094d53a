"""Parsing in pieces must agree with orjson, wherever the cuts fall."""

import json
import random

import orjson
import pytest

from kvfence.apis import bodies, relaying
from kvfence.apis.relaying import JsonSplitter, ReplyRewriter

LETTERS = ['"', "\\", ",", "[", "}", ":", "\n", "a", " ", "é", "語", "😀", "\\u", "\x00"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(relaying, "PIECE_BYTES", 64)
    monkeypatch.setattr(bodies, "_WINDOW_BYTES", 7)


def any_text(chance, longest):
    return "".join(chance.choices(LETTERS, k=chance.randint(0, longest)))


def any_value(chance, depth):
    kind = chance.randrange(5 if depth else 3)
    if kind < 2:
        return chance.choice([None, True, 0, -12, 2**63, 1.5e-7, "", [], {}])
    if kind == 2:
        return any_text(chance, chance.choice([3, 120]))
    return (
        any_object(chance, depth) if kind == 3 else [any_value(chance, depth - 1) for _ in range(chance.randrange(6))]
    )


def any_object(chance, depth=4):
    return {any_text(chance, 3): any_value(chance, depth - 1) for _ in range(chance.randrange(6))}


def any_document(chance):
    return json.dumps(any_object(chance), ensure_ascii=chance.random() < 0.5, indent=chance.choice([None, 1])).encode()


def pieces_of(raw, chance):
    splitter, step = JsonSplitter(), chance.randint(1, 200)
    for start in range(0, len(raw), step):
        yield from splitter.feed(raw[start : start + step])
    yield from splitter.finish()


def rewritten(raw, chance):
    return json.loads(ReplyRewriter(lambda reply: reply).rewritten(pieces_of(raw, chance)))


def test_a_document_is_rewritten_as_orjson_reads_it():
    chance = random.Random(1)
    for _ in range(1000):
        raw = any_document(chance)
        assert rewritten(raw, chance) == orjson.loads(raw)


def test_a_damaged_document_is_refused_exactly_when_orjson_refuses_it():
    chance, refused = random.Random(2), 0
    for _ in range(3000):
        raw = any_document(chance)
        at = chance.randrange(1, len(raw))
        raw = (
            raw[:at]
            + chance.choice([b"", b",", b'"', b"]", b"}", b"\\", b"\xff", b" 1"])
            + raw[at + chance.randrange(2) :]
        )
        try:
            orjson.loads(raw)
        except orjson.JSONDecodeError:
            refused += 1
            with pytest.raises(ValueError, match=r"."):
                rewritten(raw, chance)
        else:
            assert rewritten(raw, chance) == json.loads(raw)
    assert 1000 < refused < 2900


def test_an_edit_reaches_small_and_large_fields_at_every_level():
    def edit(reply):
        for holder in (reply, *reply.get("choices", [])):
            holder.pop("secret", None)
        return reply

    large, kept = [{"n": number} for number in range(50)], {"text": "a" * 200, "deep": {"secret": 1}}
    reply = {"secret": large, "choices": [{"secret": value, **kept} for value in (1, "b" * 200, large)], "id": 1}
    rewritten = ReplyRewriter(edit).rewritten(pieces_of(orjson.dumps(reply), random.Random(3)))
    assert orjson.loads(rewritten) == {"choices": [kept] * 3, "id": 1}


def strings_and_containers(value):
    if isinstance(value, dict | list):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        counts = [(0, 1), *map(strings_and_containers, members)]
        return tuple(map(sum, zip(*counts, strict=True)))
    return int(isinstance(value, str)), 0


def test_values_are_counted_exactly_whatever_the_strings_hold():
    chance = random.Random(4)
    for _ in range(500):
        _, quotes, containers = bodies._marks_outside_strings(raw := any_document(chance))
        assert (quotes // 2, containers) == strings_and_containers(orjson.loads(raw))


def test_the_quick_estimate_of_a_bodys_memory_is_never_below_the_exact_one():
    chance = random.Random(5)
    for _ in range(500):
        raw = orjson.dumps({"text": "a" * chance.randrange(5000), "rest": any_object(chance)})
        exact = bodies.BODY_COPIES * len(raw) + bodies._parsed_bytes(*bodies._marks_outside_strings(raw))
        assert exact <= bodies.body_cost(raw) <= exact + bodies.BODY_COPIES * len(raw) + 4096
