"""Runs vLLM's own scheduler with and without the plugin, over workers that compute nothing.

scripts/with-vllm 0.36.0 -m benchmarks.plugin.scheduler [steps] [idle] [busy]
"""

import gc
import random
import statistics
import sys
import time
from unittest.mock import patch

from stub_engine.engine import Ask, Engine, salt_of

from kvfence_vllm.adapter.install import install

LAYOUTS = ("full", "window", "state")
BLOCKS, TENANTS, AT_ONCE = 100_000, 1000, 256
ROUNDS, ROUND_STEPS, STEPS_A_SECOND = 40, 50, 50
MOST_STEP_RATIO, LEAST_ADMITTED = 1.05, 0.9
IDLE_MINUTES = (1, 4, 6, 20)


class Load:
    """Keeps an engine busy. Some tenants are far busier than others, and half of all requests go on a conversation."""

    def __init__(self, layout, has_plugin):
        sizes = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "max_num_seqs": AT_ONCE}
        self.engine = Engine(layout, BLOCKS, has_plugin, marks_memory=False, **sizes)
        self._draws, self._last, self._seconds = random.Random(0), {}, 0
        for name in ("add_request", "schedule", "update_from_output"):
            setattr(self.engine.scheduler, name, self._timed(getattr(self.engine.scheduler, name)))
        self._sweep = self._timed(self.engine.plugin.sweep if has_plugin else lambda: None)

    def fill_pool(self):
        while sum(block.block_hash is not None for block in self.engine.pool.blocks) < 0.8 * BLOCKS:
            self.run_round()

    def run_round(self):
        """Returns the scheduler's microseconds for a step."""
        self._seconds = 0
        for step in range(ROUND_STEPS):
            self.engine.add(*(self._next_ask() for _ in range(AT_ONCE - len(self.engine.scheduler.requests))))
            self.engine.step()
            if step % STEPS_A_SECOND == 0:
                self._sweep()
        return self._seconds / ROUND_STEPS * 1e6

    def _next_ask(self):
        draws = self._draws
        tenant = int(TENANTS * draws.random() ** 2)
        tokens, text = self._last.get(tenant, (0, ""))
        if not 0 < tokens < 4000 or draws.random() < 0.5:
            tokens, text = 0, str(draws.random())
        tokens += draws.randint(100, 2000)
        self._last[tenant] = tokens, text
        return Ask(salt_of(str(tenant), weight=1 + tenant % 3), tokens, text, answer=draws.randint(20, 500))

    def _timed(self, work):
        def timed(*args, **options):
            began = time.thread_time()
            result = work(*args, **options)
            self._seconds += time.thread_time() - began
            return result

        return timed


def steps():
    print("| Layout | Stock, µs a step | With the plugin | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for layout in LAYOUTS:
        loads = [Load(layout, has_plugin) for has_plugin in (False, True)]
        for load in loads:
            load.fill_pool()
            for _ in range(ROUNDS // 2):
                load.run_round()
        gc.freeze()  # As vLLM does once it has started.
        stock, ours = map(
            statistics.mean, zip(*([one.run_round() for one in loads] for _ in range(ROUNDS)), strict=True)
        )
        assert loads[1].engine.plugin.status()["active"]
        ratios.append(ours / stock)
        print(f"| {layout} | {stock:,.0f} | {ours:,.0f} | {ratios[-1]:.3f} |", flush=True)
    return max(ratios) < MOST_STEP_RATIO


def beside_idle_tenants(layout, has_plugin, minutes):
    """Ten tenants fill the pool and pause. Returns a flood's mean running requests, and how much the ten keep."""
    engine = Engine(layout, 2200, has_plugin, marks_memory=False, max_model_len=4096, max_num_batched_tokens=4096)
    prefixes = [(salt_of(str(number)), 2561, "prefix") for number in range(10)]
    for prefix in prefixes:
        engine.run(Ask(*prefix))
    with patch("time.time", return_value=time.time() + 60 * minutes):
        if has_plugin:
            engine.plugin.sweep()
        engine.add(*(Ask(salt_of("busy"), 500, answer=100) for _ in range(400)))
        running = statistics.mean(engine.step() or len(engine.scheduler.running) for _ in range(400))
    return running, sum(engine.cached(Ask(*prefix)) for prefix in prefixes) / 25_600


def idle():
    print("| Layout | Idle minutes | Running, stock | Plugin | Ratio | Prefixes kept, stock | Plugin |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for layout in LAYOUTS:
        stock, stock_kept = beside_idle_tenants(layout, False, 0)
        for minutes in IDLE_MINUTES:
            ours, kept = beside_idle_tenants(layout, True, minutes)
            running = f"{stock:.0f} | {ours:.0f} | {ours / stock:.2f}"
            print(f"| {layout} | {minutes} | {running} | {stock_kept:.0%} | {kept:.0%} |")
        ratios.append(ours / stock)
    return min(ratios) >= LEAST_ADMITTED


def finished_by_busy_tenants(layout, has_plugin, tenants):
    """Together they always have twice as many requests as the pool can run. None is ever repeated."""
    engine = Engine(layout, 2200, has_plugin, marks_memory=False, max_model_len=4096, max_num_batched_tokens=4096)
    draws, asks, finished = random.Random(0), {}, 0
    for _ in range(1000):
        for slot in range(120):
            if slot not in asks or asks[slot].request.is_finished():
                finished += slot in asks
                asks[slot] = Ask(salt_of(str(slot % tenants)), draws.randint(200, 800), answer=draws.randint(20, 180))
                engine.add(asks[slot])
        engine.step()
    return finished


def busy():
    print("| Layout | Busy tenants | Requests finished, stock | Plugin | Ratio |\n|---|--:|--:|--:|--:|")
    for layout in LAYOUTS:
        for tenants in (3, 20):
            stock, ours = (finished_by_busy_tenants(layout, has_plugin, tenants) for has_plugin in (False, True))
            print(f"| {layout} | {tenants} | {stock} | {ours} | {ours / stock:.2f} |", flush=True)
    return True


if __name__ == "__main__":
    install()
    PARTS = {"steps": steps, "idle": idle, "busy": busy}
    sys.exit(not all([PARTS[name]() for name in sys.argv[1:] or PARTS]))  # noqa: C419
