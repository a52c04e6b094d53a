import json

import httpx
import openai
import pytest

from kvfence.upstream import isolation
from tests.support.gateway import HIT, MISS, chat, eventually


async def test_two_tenants_share_the_engine_and_no_cache(gateway, vllm_url, model, long_text, monkeypatch):
    sent, fence = [], isolation.fence

    def recording(*args):
        isolated = fence(*args)
        sent.append(json.loads(isolated.payload))
        return isolated

    monkeypatch.setattr(isolation, "fence", recording)

    async def ask(tenant, question, **extra):
        messages = [{"role": "system", "content": long_text}, {"role": "user", "content": question}]
        create = gateway.sdk(tenant).chat.completions.with_raw_response.create
        reply = await create(model=model, messages=messages, temperature=0, max_tokens=4, extra_body=extra)
        usage = reply.parse().usage
        outcome = reply.headers["cache-status"], usage.prompt_tokens_details.cached_tokens
        print(tenant, question, outcome, "of", usage.prompt_tokens)
        return outcome

    assert await ask("a", "First?") == (MISS, 0)
    assert await ask("a", "First?") == (HIT, 0)
    status, reused = await ask("a", "Second?")
    assert (status, reused > 0) == (MISS, True)
    assert await ask("b", "First?", cache_salt=sent[0]["cache_salt"]) == (MISS, 0)
    # The control: that salt does open A's blocks to someone who can reach the engine.
    async with httpx.AsyncClient(timeout=60) as direct:
        usage = (await direct.post(vllm_url + "/v1/chat/completions", json=sent[0])).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0


async def test_a_tenant_reuses_as_much_of_its_prefix_as_a_direct_caller(gateway, vllm_url, model, long_text):
    async def reused(client):
        for question in ("First?", "Second?"):
            messages = [{"role": "system", "content": long_text}, {"role": "user", "content": question}]
            reply = await client.chat.completions.create(model=model, messages=messages, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    async with openai.AsyncOpenAI(base_url=vllm_url + "/v1", api_key="none") as direct:
        counts = await reused(direct), await reused(gateway.sdk())
    print("direct, and through the gateway:", counts)
    assert counts[0] == counts[1] > 0


async def test_a_real_stream_and_a_real_plain_reply_are_one_entry(gateway, model):
    request = {"model": model, "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}
    request |= {"temperature": 0, "logprobs": True, "top_logprobs": 2}
    events = await gateway.sdk().chat.completions.create(**request, stream=True)
    streamed = "".join([event.choices[0].delta.content or "" async for event in events])
    hit = await gateway.sdk().chat.completions.with_raw_response.create(**request)
    fresh = await gateway.sdk("b").chat.completions.create(**request)
    assert hit.headers["cache-status"] == HIT
    assert hit.parse().choices[0].message.content == streamed == fresh.choices[0].message.content
    assert hit.parse().usage.total_tokens == fresh.usage.total_tokens
    assert len(hit.parse().choices[0].logprobs.content) == len(fresh.choices[0].logprobs.content)


async def test_echo_and_token_ids_work_as_evaluation_harnesses_send_them(gateway, model):
    prompts = [[504, 3575, 282], [504, 6644]]
    reply = await gateway.sdk().completions.create(model=model, prompt=prompts, echo=True, logprobs=1, max_tokens=1)
    assert [len(choice.logprobs.token_logprobs) for choice in reply.choices] == [4, 3]


async def test_the_engines_own_refusal_reaches_the_client(gateway, model):
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        await gateway.sdk().completions.create(model=model, prompt="Hello", max_tokens=10**6)


async def test_the_canary_proves_the_salt(start, vllm_url):
    gateway = await start(main={"url": vllm_url, "canary": True})
    (event,) = await eventually(lambda: gateway.new_verdicts(), 110)
    assert event["verdict"] == "isolated"


async def test_after_an_erase_through_another_gateway_the_engine_reuses_nothing(
    start, vllm_url, redis_url, model, long_text
):
    shared = {"main": {"url": vllm_url}, "cache": {"ttl_seconds": 10**8}, "redis_url": redis_url, "secret": long_text}
    one, other = await start(**shared), await start(**shared)

    async def ask(tenant, question):
        reply = await other.post(chat(long_text[:2000] + question, model=model, max_tokens=1), tenant)
        return reply.headers["cache-status"], reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    for tenant in "ab":
        await ask(tenant, "First?")
    assert (await ask("a", "Second?"))[1] > 0
    await one.request("DELETE", "/v1/cache")
    assert [await ask(tenant, "First?") for tenant in "ab"] == [(MISS, 0), (HIT, 0)]
