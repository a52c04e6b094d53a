"""Each trial starts its contenders, measures them in alternating rounds, and returns the results of each round."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import uvloop

from benchmarks.gateways import agents, canned, contenders, load
from benchmarks.gateways.agent_load import requests_per_second
from benchmarks.gateways.cases import CASES
from benchmarks.gateways.contenders import Contender
from benchmarks.gateways.cpu import CpuMeter, new_serial
from benchmarks.gateways.engine import running_engine
from benchmarks.gateways.machine import forget_peak, peak_mb, resident_mb
from benchmarks.gateways.streams import events_per_second
from tests.support.gateway import HIT, MISS
from tests.support.redis import free_port

STARTERS = {
    "kvfence": contenders.kvfence,
    "release": contenders.release,
    "Portkey": contenders.portkey,
    "vllm-router": contenders.vllm_router,
    "LiteLLM": contenders.litellm,
    "relay": contenders.bare_relay,
}
_GATEWAYS = ("kvfence", "release")
AGENT_CONTENDERS = ("kvfence", "release", "Portkey", "vllm-router")
# The size that a conversation grows to, and how many run at once.
CONVERSATIONS = {"200 KB": (200_000, 16), "2 MB": (2_000_000, 4)}
MANY = 10_000
REST_SECONDS = 5
_TIMED_REQUESTS = 400
_CASE_SHARE = 1 / 40
"""The share of a round's seconds that one case of the `routes` trial gets."""


@dataclass(frozen=True)
class Trials:
    pinned: tuple
    rounds: int
    seconds: int
    against: tuple
    """The contenders to run beside the present code."""
    cases: tuple
    """The cases of the `routes` trial."""

    def throughput(self):
        with _plain_engine() as engine, self._started(self._chosen(STARTERS), engine.url) as running:
            fresh = _at_rest(running)
            for one in running.values():
                forget_peak(one.pid)
            misses = self._alternate(running, partial(load.misses_per_second, seconds=self.seconds))
            caches = {name: one for name, one in running.items() if one.on_hit}
            for one in caches.values():
                load.store_entries(one)
            hits = self._alternate(caches, partial(load.hits_per_second, seconds=self.seconds))
            memory = {"fresh_mb": fresh, "loaded_mb": _peaks(running), "idle_mb": _at_rest(running)}
            return {"misses": misses, "hits": hits, **memory}

    def latency(self):
        """What each adds to the upstream's own time."""
        figures = {}
        for kind, streams in (("miss", False), ("first_token", True)):
            replies = canned.streams_by_route() if streams else canned.answers_by_route()
            with running_engine(replies) as engine, self._started(self._chosen(STARTERS), engine.url) as running:
                measure = partial(load.times_of, count=_TIMED_REQUESTS, stream=streams)
                rounds = self._alternate({**running, "direct": Contender(engine.url)}, measure)
            for percentile in (50, 99):
                found = {name: _percentile(chain(*times), percentile) for name, times in rounds.items()}
                figures[f"{kind}_p{percentile}"] = {name: [found[name] - found["direct"]] for name in running}
        return figures

    def agents(self):
        figures = defaultdict(dict)
        starters = self._chosen({name: STARTERS[name] for name in AGENT_CONTENDERS})
        with running_engine(canned.streams_by_route()) as engine, self._started(starters, engine.url) as running:
            for api_name, api in agents.APIS.items():
                for size, rounds in self._conversations(api, running).items():
                    for who, rates in rounds.items():
                        figures[f"first {size} {api_name}"][who] = [rate.first for rate in rates]
                        figures[f"later {size} {api_name}"][who] = [rate.later for rate in rates]
        for api_name in agents.APIS:
            for turn in ("first", "later"):
                rates = {size: figures[f"{turn} {size} {api_name}"]["kvfence"] for size in CONVERSATIONS}
                figures[f"{turn}_ms {api_name}"] = {size: [1000 / one for one in rates[size]] for size in rates}
        return figures

    def _conversations(self, api, running):
        """Returns each contender's rounds by size. The sizes take turns too, since their times are compared."""
        bodies = {name: agents.requests_of(api, size) for name, (size, _) in CONVERSATIONS.items()}
        subjects = {("2 MB", who): ("2 MB", running[who]) for who in ("Portkey", "kvfence") if who in running}
        subjects |= {("200 KB", who): ("200 KB", one) for who, one in running.items()}

        def measure(subject):
            size, one = subject
            at_once = CONVERSATIONS[size][1]
            return uvloop.run(requests_per_second(one, api.route, bodies[size], self.seconds / 3, at_once))

        rounds = self._alternate(subjects, measure)
        return {size: {who: rounds[size, who] for who in running if (size, who) in rounds} for size in bodies}

    def streams(self):
        """This trial's engine can only stream, so it could not answer a canary."""
        port = free_port()
        starters = {name: partial(STARTERS[name], canary=False) for name in _GATEWAYS} | {"relay": STARTERS["relay"]}
        with self._started(self._chosen(starters), f"http://127.0.0.1:{port}") as running:
            events = self._alternate(running, lambda one: uvloop.run(events_per_second(one, port, self.seconds)))
            return {"events": events, "streams_mb": _peaks(running)}

    def tenants(self):
        """Requests go round all the tenants, and both gateways serve the same number of entries."""
        starters = {"few": contenders.kvfence, "many": partial(contenders.kvfence, tenants=MANY)}
        with _plain_engine() as engine, self._started(starters, engine.url) as running:
            for one in running.values():
                load.store_entries(one, MANY)
            hits = self._alternate(running, partial(load.hits_per_second, seconds=self.seconds, entries=MANY))
            misses = self._alternate(running, partial(load.misses_per_second, seconds=self.seconds))
            return {"tenant_hits": hits, "tenant_misses": misses}

    def fullness(self):
        """In the full cache every miss evicts an entry. The other is erased before each round, and never fills."""
        starters = {
            name: partial(contenders.kvfence, tenants=1, max_entries=most)
            for name, most in (("empty", 100 * MANY), ("full", MANY))
        }
        with _plain_engine() as engine, self._started(starters, engine.url) as running:
            load.store_entries(running["full"], MANY)

            def misses(one):
                if one is running["empty"]:
                    load.erase(one)
                return load.misses_per_second(one, self.seconds)

            figures = {"fullness_misses": self._alternate(running, misses)}
            load.erase(running["empty"])
            for one in running.values():
                load.store_entries(one)
            return {
                **figures,
                "fullness_hits": self._alternate(running, partial(load.hits_per_second, seconds=self.seconds)),
            }

    def prompt_size(self):
        with _plain_engine() as engine, contenders.kvfence(self.pinned, engine.url) as gateway:
            load.times_of(gateway, 10, prompt_bytes=10**5)
            before = forget_peak(gateway.pid)
            load.times_of(gateway, 1, prompt_bytes=10**6)
            growth = peak_mb(gateway.pid) - before
            sizes = {"100 KB": 10**5, "1 MB": 10**6}
            times = self._alternate(
                sizes, lambda size: statistics.median(load.times_of(gateway, 20, prompt_bytes=size))
            )
            return {"prompt_ms": times, "prompt_mb": {"1 MB": [growth]}}

    def routes(self):
        figures = {}
        starters = self._chosen({name: STARTERS[name] for name in _GATEWAYS})
        with running_engine({}) as engine, self._started(starters, engine.url) as running:
            meters = {who: CpuMeter(one) for who, one in running.items()}
            for name in self.cases:
                case = CASES[name]()
                engine.answer(case.route, case.reply)
                figures |= self._cpu_figures(f"cpu {name}", case, meters)
        return figures

    def _cpu_figures(self, name, case, meters):
        serial = new_serial()
        if case.cache_status in (MISS, HIT):
            for meter in meters.values():
                meter.store(case, serial)
        variants = [case, case.baseline] if case.baseline else [case]

        def measure(meter):
            return [meter.microseconds(variant, serial, self.seconds * _CASE_SHARE) for variant in variants]

        rounds = self._alternate(meters, measure)
        if not case.baseline:
            return {name: {who: [cost for (cost,) in costs] for who, costs in rounds.items()}}
        return {
            f"{name} baseline": {who: [baseline for _, baseline in costs] for who, costs in rounds.items()},
            name: {who: [cost - baseline for cost, baseline in costs] for who, costs in rounds.items()},
        }

    def _chosen(self, starters):
        return {name: start for name, start in starters.items() if name == "kvfence" or name in self.against}

    @contextmanager
    def _started(self, starters, upstream):
        with ExitStack() as stack:
            yield {name: stack.enter_context(start(self.pinned, upstream)) for name, start in starters.items()}

    def _alternate(self, subjects, measure):
        """The first round only warms them up."""
        rounds = defaultdict(list)
        for _ in range(1 + self.rounds):
            for name, subject in subjects.items():
                rounds[name].append(measure(subject))
        return {name: results[1:] for name, results in rounds.items()}


def _plain_engine():
    return running_engine(canned.answers_by_route())


def _peaks(running):
    return {name: [peak_mb(one.pid)] for name, one in running.items()}


def _at_rest(running):
    time.sleep(REST_SECONDS)
    return {name: [resident_mb(one.pid)] for name, one in running.items()}


def _percentile(values, which):
    return statistics.quantiles(values, n=100)[which - 1]
