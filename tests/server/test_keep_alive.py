import asyncio
import os
import shutil

import openai
import pytest

from kvfence.server import responder
from kvfence.server.responder import COMMENT
from tests.support.gateway import CHAT, chat, eventually, key_of
from tests.support.observer import unpadded
from tests.support.redis import free_port
from tests.support.upstream import DONE, JSONResponse, PausedReply, chunk, held_answer

ANSWER = chunk({"content": "Hi"}, "stop") + DONE


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(responder, "SILENCE_SECONDS", 0.05)


async def after_two_comments(gateway, then):
    async with gateway.http.stream("POST", CHAT, json=chat(stream=True), headers={"x-api-key": key_of("a")}) as reply:
        assert (reply.status_code, reply.headers["cache-status"]) == (200, "kvfence; fwd=miss")
        received = b""
        async for part in reply.aiter_bytes():
            received += part
            if received.count(COMMENT) >= 2:
                then()
    return unpadded(received.replace(COMMENT, b""))


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("first", [None, b"", chunk({"role": "assistant"})], ids=["head", "first token", "next token"])
async def test_comments_fill_the_wait_for_the_engine(gateway, upstream, first):
    upstream.will(held := PausedReply(first, ANSWER))
    assert await after_two_comments(gateway, held.release.set) == (first or b"") + ANSWER


@pytest.mark.usefixtures("impatient")
async def test_comments_fill_the_wait_in_the_queue_and_a_later_error_is_an_event(start, upstream):
    gateway = await start(main={"max_concurrency": 1})
    upstream.will(held := held_answer(), JSONResponse({"error": {"message": "too long"}}, 400))
    ahead = asyncio.create_task(gateway.post(chat("ahead"), "b"))
    await held.reached.wait()
    assert b'data: {"error":{"message":"too long"' in await after_two_comments(gateway, held.release.set)
    assert (await ahead).json()["choices"]


async def test_an_error_that_comes_sooner_keeps_its_status(gateway, upstream):
    upstream.will(JSONResponse({"error": {"message": "too long"}}, 400))
    assert (await gateway.post(chat(stream=True))).status_code == 400


@pytest.fixture
async def nginx_url(gateway, tmp_path):
    port = free_port()
    folders = " ".join(f"{name}_temp_path {tmp_path};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {gateway.url}; }} }}"
    main = f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
    (tmp_path / "nginx.conf").write_text(f"{main} http {{ access_log off; {folders} {server} }}")
    nginx = await asyncio.create_subprocess_exec("nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf")
    await eventually((tmp_path / "pid").exists)
    yield f"http://127.0.0.1:{port}"
    nginx.terminate()
    await nginx.wait()


@pytest.mark.skipif(not (os.environ.get("KVFENCE_TEST_SLOW") and shutil.which("nginx")), reason="slow, and needs nginx")
async def test_behind_nginx_a_first_token_that_takes_70_seconds_arrives(nginx_url, upstream):
    upstream.will(held := PausedReply(rest=ANSWER))
    asyncio.get_running_loop().call_later(70, held.release.set)
    async with openai.AsyncOpenAI(base_url=nginx_url + "/v1", api_key=key_of("a"), max_retries=0) as client:
        events = await client.chat.completions.create(**chat(), stream=True)
        assert [event.choices[0].delta.content async for event in events] == ["Hi"]
