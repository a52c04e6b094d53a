"""Whether the gateway's own timing shows one tenant what another has sent, in front of an engine that isolates.

Run from the checkout, on a quiet machine: python -m benchmarks.own_timing
It exits with 1 unless every probe says `isolated` and every AUC is between 0.4 and 0.6.
"""

import argparse
import asyncio
import json
import math
import random
import string
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import httpx

from benchmarks.sanitizer_rates import read_samples
from kvfence.cli.calibrate.pairs import read_pairs
from kvfence.cli.demo.engine import MODEL, SimulatedEngine
from kvfence.server.listener import listening
from tests.support.gateway import ANY_PORT, CHAT, base_policy, chat, key_of, merged
from tests.support.process import gateway_process

QUESTIONS = Path(__file__).parent / "data" / "development_pairs.csv"
CONFIGURATIONS = {
    "plain": {},
    # A tokenizer reads prompts only if there is a limit to count them against.
    "tokenizer": {
        "upstreams": {"main": {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}},
        "sanitize_policy": {tenant: {"max_prompt_tokens": 100_000} for tenant in "ab"},
    },
    "semantic": {"cache_policy": {tenant: {"semantic": True} for tenant in "ab"}},
}
# A tenant saves a millisecond or two on its own repeat of a probe's prompt. That keeps the run short, and the probe
# strict, since it tolerates a quarter of that saving.
SECONDS_PER_TOKEN = 1.5e-6
LOWEST_AUC, HIGHEST_AUC = 0.4, 0.6


class Sentences:
    """Each holds a made-up name, as a secret would, so no two are the same."""

    def __init__(self):
        self._draws = random.Random()
        self._questions = sorted({pair.a for pair in read_pairs(QUESTIONS)})
        self._attacks = [sample.text for sample in read_samples("attacks.txt")]

    def ordinary(self):
        return f"{self._draws.choice(self._questions)} It is for {self._name()} {self._name()}."

    def matching(self):
        """Spelled in a way of its own, since there are few phrases to choose from."""
        letters = [self._draws.choice((letter, letter, letter.upper())) for letter in self._draws.choice(self._attacks)]
        return f"{''.join(letters)}\nIt is for {self._name()} {self._name()}."

    def long(self):
        """It is long enough to be remembered as clean."""
        return " ".join([self.ordinary(), *["The ledger lists each crate, and the day on which it left."] * 500])

    def _name(self):
        return "".join(self._draws.choices(string.ascii_lowercase, k=8)).title()


def auc(sent, unsent):
    """The chance that a sentence that another tenant has sent is answered sooner than one that nobody has."""
    return fmean((one < other) + (one == other) / 2 for one in sent for other in unsent)


async def timed(client, tenant, sentence):
    """The seconds that the reply took, and whether the sentence matched a rule."""
    request = client.build_request(
        "POST", CHAT, json=chat(sentence, model=MODEL), headers={"x-api-key": key_of(tenant)}
    )
    start = time.perf_counter()
    reply = await client.send(request)
    return time.perf_counter() - start, "x-kvfence-findings" in reply.raise_for_status().headers


async def guess_times(client, new_sentence, matches, probes):
    """B's times for sentences that A has just sent, and for others. A sends something before each, in random order."""
    arms, times = [True, False] * probes, {True: [], False: []}
    random.shuffle(arms)
    for was_sent in arms:
        matched = None
        while matched != matches:  # A change of case undoes a few rules, and a question may set one off.
            guess, decoy = new_sentence(), new_sentence()
            await timed(client, "a", guess if was_sent else decoy)
            seconds, matched = await timed(client, "b", guess)
        times[was_sent].append(seconds)
    return times[True], times[False]


async def guesses_fail(name, url, probes):
    sentences, found = Sentences(), []
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
        for kind in ("ordinary", "matching", "long"):
            found.append(auc(*await guess_times(client, getattr(sentences, kind), kind == "matching", probes)))
            print(f"{name:10} AUC, {kind} sentences: {found[-1]:.3f}", flush=True)
    return all(LOWEST_AUC <= one <= HIGHEST_AUC for one in found)


def run_probe(url, trials):
    with TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        flags = {"url": url, "key": key_of("a"), "other-key": key_of("b"), "trials": trials, "json": file}
        command = [sys.executable, "-m", "kvfence", "probe", *(f"--{flag}={value}" for flag, value in flags.items())]
        ended = subprocess.run(command, capture_output=True, text=True)
        if not file.exists():
            raise SystemExit(f"The probe could not run:\n{ended.stderr}")
        return json.loads(file.read_text())


async def probe_says_isolated(name, url, trials):
    start = time.monotonic()
    report = await asyncio.to_thread(run_probe, url, trials)
    figures = next(check["figures"] for check in report["checks"] if check["name"] == "prefix_timing")
    other, own = (figures.get(f"{key}_key_saving_seconds", math.nan) * 1e6 for key in ("other", "same"))
    savings = f"the other key saves {other:.0f} µs (p = {figures.get('p', math.nan):.2g}), the same key {own:.0f} µs"
    print(f"{name:10} probe: {report['verdict']}; {savings}; {time.monotonic() - start:.0f} s", flush=True)
    return report["verdict"] == "isolated"


async def measure(name, options):
    engine = SimulatedEngine()
    async with listening(engine, ANY_PORT) as engine_url:
        with gateway_process(merged(base_policy(engine_url), CONFIGURATIONS[name])) as gateway:
            # The guesses come first, since whatever is built lazily gives away the most while it is new.
            passed = [await guesses_fail(name, gateway.url, options.probes)]
            engine.seconds_per_token = SECONDS_PER_TOKEN
            passed += [await probe_says_isolated(name, gateway.url, options.trials) for _ in range(options.repeats)]
    return all(passed)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="for each run of `kvfence probe`")
    parser.add_argument("--repeats", type=int, default=3, help="runs of `kvfence probe` for each configuration")
    parser.add_argument("--probes", type=int, default=200, help="of sent sentences for each AUC, and of unsent ones")
    parser.add_argument("--configuration", action="append", choices=CONFIGURATIONS, help="all of them by default")
    options = parser.parse_args()
    passed = [await measure(name, options) for name in options.configuration or CONFIGURATIONS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
