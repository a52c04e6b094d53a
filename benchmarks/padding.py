"""What the padding of streams hides, and what it costs.

Run from the checkout, on Linux:
  python -m benchmarks.padding cost              events for each second of the gateway's CPU, with and without padding
  python -m benchmarks.padding sizes             a classifier on event sizes, with the words of the docs as tokens
  python -m benchmarks.padding sizes --url URL   the same on an engine's own tokens, bare and through kvfence
"""

import argparse
import asyncio
import json
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import uvloop

from benchmarks.gateways.canned import delta_event
from benchmarks.gateways.contenders import kvfence
from benchmarks.gateways.streams import events_per_second
from kvfence.apis.padding import EventPadder
from kvfence.apis.sse import EventDecoder
from kvfence.cli.probe.api import APIS, ProbeQuestion
from tests.support.gateway import base_policy, key_of
from tests.support.observer import CODINGS, NO_PADDING, accuracy, events_in, observed
from tests.support.process import gateway_process
from tests.support.redis import free_port

ROUNDS, SECONDS = 16, 1
STREAMS = 100
ANSWER_TOKENS, AT_ONCE = 200, 16


def cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


async def side_by_side(plain, padded):
    """Both run at once, so that a busy machine slows them alike."""
    return await asyncio.gather(plain(**NO_PADDING), padded())


def cost():
    rates = []
    with ExitStack() as stack:
        for port in (free_port(), free_port()):
            gateway = stack.enter_context(kvfence((), f"http://127.0.0.1:{port}", canary=False))
            rates.append(partial(events_per_second, gateway, port, SECONDS, partial(cpu_seconds, gateway.pid), STREAMS))
        rounds = [uvloop.run(side_by_side(*rates[:: (-1) ** turn])) for turn in range(ROUNDS)]
    plain, padded = map(median, zip(*rounds, strict=True))
    ratios = sorted(padded / plain for plain, padded in rounds)
    print(f"Events for each second of CPU: {plain:,.0f} plain, {padded:,.0f} padded")
    print(f"Padded over plain: {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f} in {ROUNDS} rounds")


def streams_of_docs():
    words = re.findall(r" ?\w+|\S", "".join(page.read_text() for page in sorted(Path("docs").glob("*.md"))))
    answers = [words[start : start + ANSWER_TOKENS] for start in range(0, len(words), ANSWER_TOKENS)]
    bare = ["".join(delta_event({"content": word}) for word in answer).encode() for answer in answers]
    return {"bare": bare, "padded": [EventPadder().padded(stream) for stream in bare]}


async def streams_from(url, api, count):
    async with httpx.AsyncClient(base_url=url, headers=api.headers(key_of("a")), timeout=600, trust_env=False) as http:
        model, turns = (await http.get("/v1/models")).json()["data"][0]["id"], asyncio.Semaphore(AT_ONCE)

        async def ask(number):
            body = api.body(model, ProbeQuestion(f"Tell story number {number}, at length.", ANSWER_TOKENS, 1))
            async with turns:
                return (await http.post(api.route, json=body | {"stream": True})).raise_for_status().content

        return await asyncio.gather(*map(ask, range(count)))


def streams_of_engine(url, api, count):
    with gateway_process(base_policy(url)) as gateway:
        urls = {"bare": url, "kvfence": gateway.url}
        return {name: asyncio.run(streams_from(one, api, count)) for name, one in urls.items()}


def text_in(api, event):
    try:
        return api.streamed_text(json.loads(event.data))
    except (ValueError, LookupError, TypeError):
        return ""


def sizes(streams_by_name, api):
    print(f"{'':10}{'tokens':>8}{'bytes an event':>16}" + "".join(f"{coding:>10}" for coding in CODINGS))
    for name, streams in streams_by_name.items():
        read = [(events_in(one), [text_in(api, event) for event in EventDecoder().feed(one)]) for one in streams]
        samples = [[one for stream in read for one in observed(*stream, coding)] for coding in CODINGS]
        usual = median(len(event) for events, _ in read for event in events)
        print(f"{name:10}{len(samples[0]):8}{usual:16.0f}" + "".join(f"{accuracy(one):10.1%}" for one in samples))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "sizes"])
    parser.add_argument("--url")
    parser.add_argument("--api", choices=APIS, default="chat", help="with --url")
    parser.add_argument("--streams", type=int, default=32, help="with --url")
    options = parser.parse_args()
    if options.what == "cost":
        cost()
    elif options.url:
        sizes(streams_of_engine(options.url, APIS[options.api], options.streams), APIS[options.api])
    else:
        sizes(streams_of_docs(), APIS["chat"])


if __name__ == "__main__":
    main()
