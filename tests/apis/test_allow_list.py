"""Everything that the official SDKs can send is forwarded, or has a stated reason not to be."""

import re
from pathlib import Path

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count
from anthropic.types.beta import message_create_params as beta_create
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from kvfence.apis.omissions import UNSAFE
from kvfence.apis.registry import APIS
from tests.support.allow_list import HOSTED, Comparison, schema_of

SDK_TYPES = [
    ("/v1/chat/completions", chat_params.CompletionCreateParamsStreaming),
    ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
    ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
    ("/v1/responses", response_create_params.ResponseCreateParamsStreaming),
    ("/v1/messages", message_create_params.MessageCreateParamsStreaming),
    ("/v1/messages", beta_create.MessageCreateParamsStreaming),
    ("/v1/messages/count_tokens", message_count_tokens_params.MessageCountTokensParams),
    ("/v1/messages/count_tokens", beta_count.MessageCountTokensParams),
]


@pytest.mark.parametrize(("route", "params"), SDK_TYPES)
def test_the_allow_list_knows_all_of_an_sdks_request(route, params):
    comparison = Comparison(APIS[route].body, schema_of(params))
    assert comparison.unknown - {".betas"} == set()  # The SDK sends that one as a header.
    assert {kind for kind in comparison.left_out if not HOSTED.fullmatch(kind)} == set()


def test_the_comparison_sees_a_new_field_a_new_word_and_a_new_kind():
    part = {"properties": {"type": {"enum": ["input_text"]}, "tone": {}}}
    message = {"properties": {"type": {"enum": ["message"]}, "role": {"enum": ["user"]}, "content": {"items": part}}}
    items = {"anyOf": [message, {"properties": {"type": {"enum": ["dance"]}}}]}
    schema = {"properties": {"novel": {}, "truncation": {"enum": ["auto", "middle"]}, "input": {"items": items}}}
    comparison = Comparison(APIS["/v1/responses"].body, schema)
    assert comparison.unknown == {".novel", ".truncation=middle", ".input[](message)(user).content[](input_text).tone"}
    assert comparison.left_out == {"dance"}


def test_the_docs_name_each_field_that_is_not_forwarded():
    documented = re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/fields.md").read_text("utf-8"))
    omitted = {*UNSAFE, *(name for api in APIS.values() for name in api.body.omitted)}
    assert omitted.difference(documented) == set()
