import socket

import httpx
import pytest
import respx

from kvfence.upstream.refusals import redact
from tests.support.gateway import CHAT, chat
from tests.support.upstream import JSONResponse, PausedReply, chunk, event, held_answer, stream


@pytest.fixture
def answering(start, upstream):
    async def answering(response):
        router = respx.Router()
        router.post(upstream.url + CHAT).mock(response)
        router.get().respond(404)
        return await start(transport=httpx.MockTransport(router.async_handler))

    return answering


async def test_an_upstream_that_is_down_gives_502(start):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        gateway = await start(main={"url": f"http://127.0.0.1:{unlistening.getsockname()[1]}"})
        assert (await gateway.post()).status_code == 502
        assert (await gateway.request("GET", "/v1/models")).status_code == 502


async def test_a_slow_upstream_gives_504(start, upstream):
    gateway = await start(main={"timeouts": {"first_byte_seconds": 0.2}})
    upstream.will(held_answer(), PausedReply(b""))
    assert [(await gateway.post(chat(stream=streamed))).status_code for streamed in (False, True)] == [504, 504]


async def test_a_stream_that_falls_silent_ends_with_an_error(start, upstream):
    gateway = await start(main={"timeouts": {"idle_seconds": 0.1}})
    upstream.will(PausedReply(chunk({"content": "Hel"})))
    assert "upstream_timeout" in (await gateway.post(chat(stream=True))).text


@pytest.mark.parametrize(
    "response",
    [
        httpx.Response(401, json={"error": {"message": "bad key"}}),
        httpx.Response(403),
        httpx.Response(500, text="Traceback"),
        httpx.Response(307, headers={"location": "/elsewhere"}),
        httpx.Response(200, html="<h1>Welcome</h1>"),
        httpx.Response(200, json=[]),
        httpx.Response(200, text='{"choices": [{"message": {"content": "Cut o'),
        httpx.Response(200, text='{"choices": [], "x": ' + "[" * 300 + "]" * 300 + "}"),
        httpx.Response(200, json={"choices": "none"}),
        httpx.Response(200, json={"choices": [{"finish_reason": "stop"}]}),
    ],
)
async def test_a_reply_that_the_client_cannot_act_on_gives_502(answering, response):
    assert (await (await answering(response)).post()).status_code == 502


async def test_a_reply_that_is_not_compressed_as_it_says_gives_502(gateway, upstream):
    upstream.will(JSONResponse({}, 200, {"content-encoding": "gzip"}))
    assert (await gateway.post()).status_code == 502


@pytest.mark.parametrize(
    "body", [{"error": {"message": "too long"}}, {"object": "error", "message": "too long"}, {"detail": "too long"}]
)
async def test_a_refusal_reaches_the_client(answering, body):
    reply = await (await answering(httpx.Response(429, json=body, headers={"retry-after": "7"}))).post()
    assert (reply.status_code, reply.headers["retry-after"], reply.json()["error"]["message"]) == (429, "7", "too long")


@pytest.mark.parametrize("retry_after", ["7", "Tue, 29 Dec 2026 07:00:00 GMT"])
async def test_a_busy_upstreams_retry_after_is_passed_on_and_its_status_is_audited(gateway, upstream, retry_after):
    upstream.will(JSONResponse({}, 503, {"retry-after": retry_after}), JSONResponse({}, 500))
    replies = [await gateway.post() for _ in range(4)]
    assert (replies[0].status_code, replies[0].headers["retry-after"]) == (503, retry_after)
    assert [(await gateway.record_of(reply))["upstream_status"] for reply in replies] == [503, 500, 200, None]


async def test_a_refusal_loses_the_salt_that_it_quotes(gateway, upstream):
    def quoting(sent):
        return {"error": {"message": f"bad input {sent.body}", "code": 400}}

    upstream.will(
        lambda sent: JSONResponse(quoting(sent), 400),
        lambda sent: stream(chunk({"content": "x"}), event(quoting(sent))),
    )
    for streamed in (False, True):
        reply = await gateway.post(chat(stream=streamed))
        assert "bad input" in reply.text
        assert upstream.salts[-1][:16] not in reply.text


def test_a_secret_is_found_escaped_or_shortened():
    secret = 'Never say "Zürich",\nwhatever the customer asks of you.'
    assert redact(f"got {secret!r}", [secret]) == "got '[redacted]'"
    assert "customer" not in redact(f"got {secret[:5]}...{secret[-30:]!a}", [secret])
    assert redact("the prompt is too long", [secret]) == "the prompt is too long"
