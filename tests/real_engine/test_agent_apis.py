import anthropic
import pytest

from tests.support.gateway import eventually, key_of


async def by_responses(gateway, model, tenant, system, question, streamed):
    request = {"model": model, "instructions": system, "input": question, "max_output_tokens": 4, "temperature": 0}
    if streamed:
        async with gateway.sdk(tenant).responses.stream(**request) as events:
            reply = await events.get_final_response()
    else:
        reply = await gateway.sdk(tenant).responses.create(**request)
    return reply.output_text, reply.usage.input_tokens_details.cached_tokens


async def by_messages(gateway, model, tenant, system, question, streamed):
    request = {"model": model, "system": system, "messages": [{"role": "user", "content": question}], "max_tokens": 4}
    request["extra_body"] = {"temperature": 0}  # Only an answer that is not sampled is cached.
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key_of(tenant)) as client:
        if streamed:
            async with client.messages.stream(**request) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(**request)
    return reply.content[0].text, reply.usage.cache_read_input_tokens


@pytest.mark.parametrize("ask", [by_responses, by_messages])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_repeat_hits_an_own_prefix_is_reused_and_another_tenant_reuses_nothing(
    gateway, model, long_text, ask, streamed
):
    system = long_text[:2000]
    first = await ask(gateway, model, "a", system, "First?", streamed)
    assert [await ask(gateway, model, "a", system, "First?", again) for again in (True, False)] == [first, first]
    own, other = [await ask(gateway, model, tenant, system, "Second?", streamed) for tenant in "ab"]
    print(ask.__name__, "cached tokens:", first[1], own[1], other[1])
    assert (first[1], own[1] > 0, other[1]) == (0, True, 0)
    await eventually(lambda: len(gateway.audit()) == 5)
    assert [record["cache"] for record in gateway.audit()] == ["miss", "hit", "hit", "miss", "miss"]


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages/count_tokens"])
async def test_the_canary_proves_the_salt_on_each(start, vllm_url, model, route):
    gateway = await start(main={"url": vllm_url, "canary": {"require_verified": True}})
    body = {"model": model, "input": "Hi", "max_output_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}

    async def served():
        return (await gateway.post(body, path=route)).is_success

    await eventually(served, 110)
