import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.apis.call import parse_call
from kvfence.apis.registry import APIS
from kvfence.errors import BadRequestError
from tests.support.gateway import CHAT, chat

WORDS = ["role", "user", "assistant", "tool", "content", "type", "text", "image_url", "url", "function", "name"]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=12,
)
SMALLEST = {"model": "m", "messages": chat()["messages"], "prompt": "x", "input": "x", "max_tokens": 1}
SMALLEST |= {"query": "x", "documents": ["x"], "tokens": [1]}


def keyed(body):
    return parse_call(APIS[CHAT], json.dumps(body).encode()).keyed_units()


def with_schema(*names):
    return chat(tools=[{"function": {"name": "f", "parameters": {"properties": dict.fromkeys(names, True)}}}])


def test_the_key_ignores_order_and_spelling_that_cannot_change_the_answer():
    one = {"model": "m", "temperature": 0, "logit_bias": {"1": 1, "2": 1}, "messages": chat()["messages"]}
    other = {"messages": [{"content": "Hello?", "role": "user", "name": None}], "logit_bias": {"2": 1, "1": 1}}
    assert keyed(one) == keyed({**other, "temperature": 0.0, "stream": True, "user": "u", "n": None, "model": "m"})


def test_order_inside_a_schema_counts():
    assert keyed(with_schema("a", "b")) != keyed(with_schema("b", "a"))


def test_every_forwarded_field_but_a_short_list_is_in_the_key():
    unkeyed = set().union(*(api.unkeyed for api in APIS.values()))
    assert unkeyed == {"stream", "stream_options", "user", "safety_identifier", "metadata"}
    assert keyed(chat(top_k=1)) != keyed(chat(top_k=2))


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(data=st.data(), value=ANY_JSON)
def test_any_value_in_any_field_is_accepted_or_refused_by_name(api, data, value):
    field = data.draw(st.sampled_from(list(api.body.fields)))
    required = [*api.body.required, *["input"] * ("input" in api.body.fields)]
    try:
        call = parse_call(api, json.dumps({**{name: SMALLEST[name] for name in required}, field: value}).encode())
    except BadRequestError as error:
        refusal = error
    else:
        assert call.keyed_units()
        return
    assert refusal.code == "invalid_json" or refusal.param.startswith(field)
