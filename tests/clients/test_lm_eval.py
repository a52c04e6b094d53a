"""The log-likelihood request of lm-evaluation-harness 0.4.13's `local-completions` model."""

import pytest

from tests.support.gateway import HIT, MISS
from tests.support.upstream import completion


def scored(index, prompt):
    """The echoed prompt and one new token. Nothing comes before the first, so it has no score."""
    tokens = [f"<{token}>" for token in [*prompt, 0]]
    scores = [-(index + place) / 7 for place in range(1, len(tokens))]
    logprobs = {
        "tokens": tokens,
        "text_offset": [len("".join(tokens[:place])) for place in range(len(tokens))],
        "token_logprobs": [None, *scores],
        "top_logprobs": [None, *({token: score} for token, score in zip(tokens[1:], scores, strict=True))],
    }
    return {"index": index, "text": "".join(tokens), "logprobs": logprobs, "finish_reason": "length"}


@pytest.mark.parametrize("prompts", [[[785, 6722, 315]], [[785, 6722, 315], [785, 12095]]], ids=["one", "batch"])
async def test_a_log_likelihood_request_and_its_scores_pass_unchanged(gateway, upstream, prompts):
    body = {
        "model": "m",
        "prompt": prompts,
        "temperature": 0,
        "max_tokens": 1,
        "logprobs": 1,
        "seed": 1234,
        "echo": True,
    }
    choices = [scored(index, prompt) for index, prompt in enumerate(prompts)]
    upstream.will(completion(object="text_completion", choices=choices))
    for status in (MISS, HIT):
        reply = await gateway.post(body, path="/v1/completions")
        assert reply.status_code == 200, reply.text
        assert (reply.headers["cache-status"], reply.json()["choices"]) == (status, choices)
    assert [request.body for request in upstream.received] == [{**body, "cache_salt": upstream.salts[0]}]
