import asyncio
import json
import socket

import pytest

from kvfence.cli.demo.engine import MODEL
from kvfence.server.listener import listening
from kvfence.settings import Address
from tests.support.gateway import CHAT, chat, eventually
from tests.support.upstream import JSONResponse, Upstream, completion, held_answer

STEADY = {"ttl_seconds": 10**8, "max_entries": 0}


def conversation(opening, turns):
    return {"model": MODEL, "messages": [{"role": "user", "content": opening}, *chat("And then?")["messages"] * turns]}


def openings(upstream):
    return [sent.body["messages"][0]["content"] for sent in upstream.received if b"topic" in sent.raw]


@pytest.fixture
async def pair(upstream, new_upstream):
    return upstream, await new_upstream()


async def test_a_conversation_sticks_to_one_replica_from_any_gateway(start, pair, redis_url):
    shared = {"main": {"url": [one.url for one in pair]}, "secret": "s" * 32, "redis_url": redis_url, "cache": STEADY}
    for turns, gateway in enumerate([await start(**shared), await start(**shared)]):
        for topic in range(30):
            await gateway.post(conversation(f"topic {topic}", turns))
    first, second = (set(openings(one)) for one in pair)
    assert (bool(first), bool(second), first & second) == (True, True, set())


async def test_an_overloaded_replica_is_passed_over(start, pair):
    gateway = await start(main={"url": [one.url for one in pair]}, cache=STEADY)
    held = held_answer()
    pair[0].pages[CHAT] = pair[1].pages[CHAT] = held
    calls = asyncio.gather(*[gateway.post(conversation("topic", n)) for n in range(40)])
    await eventually(lambda: sum(len(one.received) for one in pair) == 40)
    held.release.set()
    await calls
    assert min(len(one.received) for one in pair) >= 5


async def test_only_a_request_that_cannot_have_begun_is_tried_elsewhere(start, pair):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{unlistening.getsockname()[1]}", *[one.url for one in pair]]
        gateway = await start(main={"url": urls}, cache=STEADY)
        assert {(await gateway.post(chat(str(n)))).status_code for n in range(30)} == {200}
        assert (await gateway.request("GET", "/v1/models")).status_code == 200
        pair[0].engine = pair[1].engine = JSONResponse({}, 503)
        assert (await gateway.post(chat("topic"))).status_code == 502
    assert sum(len(openings(one)) for one in pair) == 1


@pytest.fixture
def closing_engine(start, stack, _breaks_at_once):
    """Answers so many requests on each connection, and closes it on reading the next. Also gives what it has read."""

    async def started(answers):
        requests, body = [], json.dumps(completion()).encode()

        async def closing(reader, writer):
            answered = 0
            while request := await reader.read(2**16):
                if request.startswith(b"GET"):
                    writer.write(b"HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
                    break
                requests.append(request)
                if answered == answers or b"fatal" in request:
                    break
                answered += 1
                await asyncio.sleep(0.05)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
            writer.close()

        server = await asyncio.start_server(closing, "127.0.0.1")
        stack.callback(server.close)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return await start(main={"url": url}, cache=STEADY), requests

    return started


@pytest.mark.parametrize(("answers", "statuses", "seen"), [(1, [200] * 3, 4), (0, [502] * 3, 3)])
async def test_a_connection_closed_as_it_is_reused_is_no_error(closing_engine, answers, statuses, seen):
    gateway, requests = await closing_engine(answers)
    assert ([(await gateway.post()).status_code for _ in range(3)], len(requests)) == (statuses, seen)


async def test_a_request_that_breaks_each_connection_of_a_warm_pool_is_sent_twice(closing_engine):
    gateway, requests = await closing_engine(100)
    await asyncio.gather(*[gateway.post(chat(str(n))) for n in range(10)])
    assert (await gateway.post(chat("fatal"))).status_code == 502
    assert sum(b"fatal" in request for request in requests) == 2


async def test_each_address_of_a_name_is_a_replica_with_its_own_verdict(start, upstream, stack, monkeypatch):
    port, leaking = int(upstream.url.rpartition(":")[2]), Upstream(honours_salt=False)
    await stack.enter_async_context(listening(leaking, Address("127.0.0.2", port), grace_seconds=1))
    resolve = socket.getaddrinfo

    def headless(host, *args, **options):
        hosts = ["127.0.0.1", "127.0.0.2"] if host == "pods.test" else [host]
        return [found for one in hosts for found in resolve(one, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", headless)
    gateway = await start(main={"url": f"http://pods.test:{port}", "expand_addresses": True, "canary": True})
    assert {(await gateway.post(conversation(f"topic {n}", 0))).status_code for n in range(20)} == {200}
    await gateway.ready()
    await eventually(lambda: sum(run["channel"] == "prefix" for run in gateway.new_verdicts()) == 8)
    assert {run["verdict"] for run in gateway.new_verdicts() if run["channel"] == "prefix"} == {"isolated", "leaking"}
    assert (len(openings(upstream)), openings(leaking)) == (20, [])
