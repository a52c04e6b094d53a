import json
import random
import re

import pytest

from kvfence.apis import padding
from kvfence.apis.padding import EventPadder
from kvfence.apis.sse import EventDecoder, encode_event
from tests.support.observer import CODINGS, accuracy, events_in, observed, unpadded
from tests.support.upstream import DONE, chunk

TEXTS = ["a", " the", " internationalization", "\n\n", '"\\', "\x01", "日本語", "🙂🙂", " " * 64]


def logprobs_of(text):
    token = {"token": text, "logprob": -len(text) / 7, "bytes": list(text.encode())}
    return {"content": [{**token, "top_logprobs": [token] * 5}]}


EVENTS = {
    "content": lambda text, number: chunk({"content": text}),
    "reasoning": lambda text, number: chunk({"reasoning": text}),
    "arguments": lambda text, number: chunk({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
    "logprobs": lambda text, number: chunk({"content": text[:8]}, logprobs=logprobs_of(text[:8])),
    "numbered": lambda text, number: encode_event({"sequence_number": 10**number, "delta": text}, "a.delta"),
}


@pytest.fixture
def _no_noise(monkeypatch):
    monkeypatch.setattr(padding, "RAND_bytes", bytes)


@pytest.mark.usefixtures("_no_noise")
@pytest.mark.parametrize("event", EVENTS.values(), ids=EVENTS)
def test_before_the_noise_every_token_has_the_same_size_wherever_a_buckets_edge_falls(event):
    for name in range(0, 300, 7):
        events = [event(text, at).replace(b"{", b'{"m":"%b",' % (b"m" * name), 1) for at, text in enumerate(TEXTS)]
        one_by_one, together = EventPadder(), EventPadder()
        sizes = [len(one_by_one.padded(one)) for one in events]
        assert len(set(sizes)) == 1
        assert list(map(len, events_in(together.padded(b"".join(events))))) == sizes


def test_a_large_event_does_not_make_the_rest_large():
    padder = EventPadder()
    assert len(padder.padded(chunk({"content": "x" * 10**6}))) < 10**6 + 5000
    assert len(padder.padded(chunk({"content": "x"}))) < 1000


@pytest.mark.parametrize(
    "event",
    [
        b'data:{"a":{}}\n\n',
        b'event: e\ndata: {"a":1   }\n\n',
        b'data: {"a":1} \t\n\n',
        b'data: {"a":1}\nevent: e\nid: {7}\n\n',
        b'data: {"a":\ndata: 1\ndata:}\n\n',
        b'data: {"a":1}\n: {"b":2}\n\n',
    ],
)
def test_any_way_to_write_an_event_is_padded_and_keeps_its_meaning(event):
    (before,), (after,) = EventDecoder().feed(event), EventDecoder().feed(EventPadder().padded(event))
    payload = json.loads(after.data)
    assert len(payload.pop("obfuscation")) >= 100
    assert (payload, after.name) == (json.loads(before.data), before.name)


@pytest.mark.parametrize(
    "event", [b"", DONE, b': {"a":1}\n\n', b"data: {}\n\n", b"data: { }\n\n", b"data: {\ndata:}\n\n", b"}\n\n"]
)
def test_what_holds_no_token_is_left_alone(event):
    assert EventPadder().padded(event) == event


def test_the_filler_spells_nothing_and_follows_no_seed():
    def fillers():
        random.seed(0)
        return re.findall(rb'"obfuscation":"(.*?)"', EventPadder().padded(chunk({"content": "x"}) * 100))

    first = fillers()
    assert len({*first, *fillers()}) == 200
    assert not re.search(rb"(?i)[^b-df-hj-np-tv-xz]", b"".join(first))


@pytest.mark.parametrize("coding", CODINGS)
def test_a_classifier_tells_short_tokens_from_long_only_without_padding(coding):
    """With 3,000 tokens to test on, a score varies by about 0.01."""
    draws = random.Random(0)
    words = ["".join(draws.choices("etaoinshrdlu", k=draws.choice([1, 2, 3, 7, 9, 12]))) for _ in range(6000)]
    texts = draws.choices(words, k=6000)
    bare = b"".join(chunk({"content": text}) for text in texts)
    padded = EventPadder().padded(bare)
    assert unpadded(padded) == bare
    assert accuracy(observed(events_in(bare), texts, coding)) > (0.99 if coding == "identity" else 0.75)
    assert accuracy(observed(events_in(padded), texts, coding)) < 0.57
