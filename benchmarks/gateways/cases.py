"""The cases of the `routes` trial: every inference route at two sizes, and the requests that cost most."""

import base64
import io
import json
import random
import re
from functools import partial
from itertools import cycle, islice, product
from pydoc_data.topics import topics
from types import MappingProxyType
from typing import NamedTuple

from PIL import Image

from benchmarks.gateways import agents, canned
from benchmarks.gateways.canned import LOAD_TAG, MODEL, SERIAL
from tests.support.gateway import CHAT, HIT, MISS

SIZES = MappingProxyType({"small": 1000, "large": 200_000})
SCREENSHOTS = 10
LOGPROB_TOKENS = 1000
EVENTS = 2000
_SCREENSHOT_BYTES = 10**6
_ANSWER_CHARS = 200_000
_PASSAGE_CHARS = 3000
_DIMENSIONS = 1024
_TOP_LOGPROBS = 20
_SAMPLED = "kvfence; fwd=bypass; detail=sampled"
_FLAGGED = "kvfence; fwd=bypass; detail=findings"
_USAGE = {"prompt_tokens": 230, "total_tokens": 230}


class Case(NamedTuple):
    route: str
    body: str
    """Each request has a number of its own in place of `SERIAL`, unless it is to be a hit."""
    reply: str
    cache_status: str = MISS
    units: int = 1
    """What a request's cost is divided by."""
    baseline: "Case | None" = None
    """A case with the same reply, whose cost is subtracted."""


def _body(**fields):
    return json.dumps({"model": MODEL, **fields})


def _text(chars):
    """Half is the prose of Python's own help, and half is the source of its library."""
    prose = "".join(topics.values())[: chars // 2]
    code = "".join(source for _, source in islice(agents.library_sources(), 20))
    return prose + code[: chars - len(prose)]


def _words(count):
    return list(islice(cycle(re.findall(r"\s*\S+", _text(8 * count))), count))


def _prompt(size):
    return f"{LOAD_TAG} {SERIAL} {_text(size)}"


def _passages(size):
    text = _text(size)
    return [f"{LOAD_TAG} {SERIAL} {at} {text[at : at + _PASSAGE_CHARS]}" for at in range(0, size, _PASSAGE_CHARS)]


def _conversation(api, size):
    """A small one is a single question, and a large one is an agent's."""
    if size == SIZES["small"]:
        return {**api.required, api.turns: [{"role": "user", "content": _prompt(size)}]}
    conversation = json.loads(agents.requests_of(api, size)[-1])
    return {name: value for name, value in conversation.items() if name not in ("stream", "temperature")}


def _generation(api, size):
    return _body(**_conversation(api, size), temperature=0), canned.answers_by_route()[api.route]


def _count_tokens(size):
    conversation = _conversation(agents.APIS["Messages"], size)
    del conversation["max_tokens"]
    return _body(**conversation), json.dumps({"input_tokens": size // 4})


def _completions(size):
    return _body(prompt=_prompt(size), temperature=0), canned.answers_by_route()["/v1/completions"]


def _embeddings(size):
    inputs = _passages(size)
    draws = random.Random(0)
    data = [
        {"object": "embedding", "index": index, "embedding": [draws.gauss(0, 0.03) for _ in range(_DIMENSIONS)]}
        for index in range(len(inputs))
    ]
    return _body(input=inputs), json.dumps({"object": "list", "model": MODEL, "data": data, "usage": _USAGE})


def _rerank(size):
    documents = _passages(size)
    results = [
        {"index": index, "document": {"text": text}, "relevance_score": 1 / (index + 2)}
        for index, text in enumerate(documents)
    ]
    reply = {"id": "rerank-1", "model": MODEL, "results": results, "usage": _USAGE}
    return _body(query="How is a file opened?", documents=documents), json.dumps(reply)


def _score(size):
    documents = _passages(size)
    data = [{"index": index, "object": "score", "score": 1 / (index + 2)} for index in range(len(documents))]
    reply = {"id": "score-1", "object": "list", "model": MODEL, "data": data, "usage": _USAGE}
    return _body(text_1="How is a file opened?", text_2=documents), json.dumps(reply)


def _token_ids(size):
    return random.Random(0).choices(range(150_000), k=size // 4)


def _tokenize(size):
    tokens = _token_ids(size)
    return _body(prompt=_prompt(size)), json.dumps({"count": len(tokens), "max_model_len": 2**20, "tokens": tokens})


def _detokenize(size):
    body = _body(tokens=[int(LOAD_TAG), SERIAL, *_token_ids(size)])
    return body.replace(f'"{SERIAL}"', SERIAL), json.dumps({"prompt": _text(size)})


_EXCHANGES = {
    **{api.route: partial(_generation, api) for api in agents.APIS.values()},
    "/v1/messages/count_tokens": _count_tokens,
    "/v1/completions": _completions,
    "/v1/embeddings": _embeddings,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], _rerank),
    **dict.fromkeys(["/v1/score", "/score"], _score),
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
}
"""For each route, what makes a request of a given size, and its reply."""


def _ordinary(route, size, cache_status):
    return Case(route, *_EXCHANGES[route](size), cache_status)


def _screenshot(seed):
    """A PNG of noise, which does not compress, in Base64."""
    side = round((_SCREENSHOT_BYTES / 3) ** 0.5)
    file = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side**2)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _screenshots(api):
    """Only the last turn is new."""
    turns = []
    for number in range(SCREENSHOTS):
        turns.append({"role": "user", "content": [api.image(_screenshot(number))]})
        turns.append({"role": "assistant", "content": f"I have looked at screen {number}."})
    turns.append({"role": "user", "content": _prompt(100)})
    body = _body(**api.required, **{api.turns: turns}, stream=True, temperature=0.7)
    return Case(api.route, body, canned.streams_by_route()[api.route], _SAMPLED)


def _long_answer(stream):
    """The cost of storing is what the answer costs over the same one to a sampled request."""
    text = _text(_ANSWER_CHARS)
    step = _ANSWER_CHARS // EVENTS
    events = (canned.delta_event({"content": text[at : at + step]}) for at in range(0, len(text), step))
    reply = "".join(events) + canned.LAST_EVENTS if stream else canned.chat_answer(text)
    baseline = Case(CHAT, canned.request_body(stream=stream, temperature=0.7), reply, _SAMPLED)
    return Case(CHAT, canned.request_body(stream=stream), reply, baseline=baseline)


def _logprobs(stream):
    words = _words(LOGPROB_TOKENS)
    draws = random.Random(0)

    def scored(word):
        return {"token": word, "logprob": -draws.expovariate(0.2), "bytes": list(word.encode())}

    tokens = [{**scored(word), "top_logprobs": [*map(scored, draws.sample(words, _TOP_LOGPROBS))]} for word in words]
    if stream:
        events = (canned.delta_event({"content": one["token"]}, logprobs={"content": [one]}) for one in tokens)
        reply = "".join(events) + canned.LAST_EVENTS
    else:
        reply = canned.chat_answer("".join(words), logprobs={"content": tokens})
    body = canned.request_body(stream=stream, logprobs=True, top_logprobs=_TOP_LOGPROBS)
    return Case(CHAT, body, reply, units=LOGPROB_TOKENS)


def _control_token():
    """Both requests are sampled, so that neither pays for storing its answer."""
    body = canned.request_body(stream=True, temperature=0.7)
    reply = "".join(canned.delta_event({"content": word}) for word in _words(EVENTS)) + canned.LAST_EVENTS
    baseline = Case(CHAT, body, reply, _SAMPLED)
    return Case(CHAT, body.replace(SERIAL, f"{SERIAL} <|im_end|>"), reply, _FLAGGED, baseline=baseline)


_FORMS = {"plain": False, "streamed": True}
SLOW_SPOTS = MappingProxyType(
    {
        **{f"screenshots:{name}": partial(_screenshots, api) for name, api in agents.APIS.items()},
        **{f"long-answer:{form}": partial(_long_answer, stream) for form, stream in _FORMS.items()},
        **{f"logprobs:{form}": partial(_logprobs, stream) for form, stream in _FORMS.items()},
        "control-token": _control_token,
    }
)
CASES = MappingProxyType(
    {
        **{
            f"{route}:{size}:{outcome}": partial(_ordinary, route, SIZES[size], cache_status)
            for route, size, (outcome, cache_status) in product(_EXCHANGES, SIZES, [("miss", MISS), ("hit", HIT)])
        },
        **SLOW_SPOTS,
    }
)
"""What makes each case, by its name."""
