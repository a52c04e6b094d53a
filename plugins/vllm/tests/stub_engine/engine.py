"""Drives an engine core step by step. Each request marks the memory of its blocks with its tenant's byte."""

import itertools
import random
import secrets
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore

from kvfence_vllm.core import CorePlugin
from kvfence_vllm.label import PUBLIC_PARTITION, label_of
from stub_engine.executor import StubExecutor
from stub_engine.model import BLOCK_TOKENS, VOCABULARY, write_model

FAR_OFF = 10**10
MAX_STEPS, MAX_CALLS = 20_000, 1000


def partition_of(tenant):
    return tenant.encode().hex().rjust(16, "0")


def salt_of(tenant, weight=1, reserved_tokens=0, expires=FAR_OFF, generation=0):
    secret = f"{tenant}/{generation}".encode().ljust(32).hex()
    return f"{secret}-kvf1-{partition_of(tenant)}-{round(weight * 1000)}-{reserved_tokens}-{expires}"


def opted_in(salt, call_id=None):
    return f"{salt}-p{call_id or secrets.token_urlsafe(9)[:9]}"


def offers_of(names, gateway="g"):
    return {name: {"salt": salt_of(gateway, expires=0, generation=name)} for name in names}


@dataclass(eq=False)
class Ask:
    """Prompts with the same `text` are alike as far as both go."""

    salt: str | None
    tokens: int
    text: str = field(default_factory=secrets.token_hex)
    answer: int = 1
    priority: int = 0
    options: dict = field(default_factory=dict)
    opening: tuple[str, int] = ("", 0)
    """Its first so many tokens are those of another text."""
    adapter: str | None = None
    hits: int | None = None
    """The tokens that it found cached, here or in a connector, once it has been scheduled."""
    request: object = None

    @property
    def preemptions(self):
        return self.request.num_preemptions


def config_of(layout, blocks, **options):
    defaults = {"max_model_len": 1024, "max_num_batched_tokens": 192, "max_num_seqs": 128, "async_scheduling": False}
    with tempfile.TemporaryDirectory() as folder:
        config = EngineArgs(
            model=write_model(Path(folder)),
            distributed_executor_backend=StubExecutor,
            additional_config={"layout": layout},
            block_size=BLOCK_TOKENS,
            num_gpu_blocks_override=blocks + 1,
            enforce_eager=True,
            **{"skip_tokenizer_init": True, "enable_prefix_caching": True, **defaults, **options},
        ).create_engine_config()
    if "state" in layout and hasattr(config.cache_config, "mamba_cache_mode"):
        config.cache_config.mamba_cache_mode = "align"
    return config


class Engine:
    def __init__(self, layout="full", blocks=96, has_plugin=True, marks_memory=True, **options):
        self.core = EngineCore(config_of(layout, blocks, **options), StubExecutor, False)
        self.scheduler, self.worker = self.core.scheduler, self.core.model_executor.worker
        self.manager = self.scheduler.kv_cache_manager
        self.pool = self.manager.block_pool
        self.plugin = CorePlugin(self.core) if has_plugin else None
        self._numbers, self._asks, self._marks = itertools.count(), {}, {}
        groups = self.worker.model_runner.kv_cache_config.kv_cache_groups
        self._memory = [self.worker.caches[next(iter(one.layer_names))].view(torch.uint8).numpy() for one in groups]
        if marks_memory:
            self.worker.on_step = self._on_step

    def prepared(self, ask):
        number = next(self._numbers)
        prompt = random.Random(ask.text).choices(range(VOCABULARY), k=ask.tokens)
        prompt[: ask.opening[1]] = random.Random(ask.opening[0]).choices(range(VOCABULARY), k=ask.opening[1])
        adapter = ask.adapter and LoRARequest(ask.adapter, 1, ask.adapter)
        parameters = SamplingParams(max_tokens=ask.answer, **ask.options)
        sent = EngineCoreRequest(str(number), prompt, None, parameters, None, number, adapter, ask.salt, None)
        sent.priority = ask.priority
        return self.core.preprocess_add_request(sent)[0]

    def add(self, *asks):
        for ask in asks:
            ask.request = self.prepared(ask)
            self._asks[ask.request.request_id] = ask
            self.core.add_request(ask.request)

    def step(self, steps=1):
        for _ in range(steps):
            self.core.step_fn()

    def run(self, *asks):
        """Ends every request, and returns the hits of these."""
        self.add(*asks)
        for _ in range(MAX_STEPS):
            if not (self.scheduler.has_requests() or self.core.batch_queue):
                return [ask.hits for ask in asks]
            self.step()
        raise AssertionError("The engine is stuck.")

    def publish(self, gateway="g", **prefixes):
        """Does as a gateway would, and returns each prefix's state. Each is given as the fields of an `Ask`."""
        offers = offers_of(prefixes, gateway)
        for _ in range(MAX_CALLS):
            states = self.plugin.announce(offers)["prefixes"]
            if not (due := [name for name, state in states.items() if state["wants_call"]]):
                return states
            self.run(Ask(offers[due[0]]["salt"], **prefixes[due[0]]))
        raise AssertionError("Publishing makes no headway.")

    def cached(self, ask):
        """Returns the tokens that the pool itself could give this request, and changes nothing."""
        return self.manager.get_computed_blocks(self.prepared(ask))[1]

    def resident(self, tenant):
        status = self.plugin.status()
        assert status["active"], status["reason"]
        return status["resident_tokens"].get(partition_of(tenant), 0)

    def blocks_marked_by(self, tenant):
        mark = self._mark_of(salt_of(tenant))
        return [block for block in self.pool.blocks if any((one[block.block_id] == mark).any() for one in self._memory)]

    def _mark_of(self, salt):
        return self._marks.setdefault(label_of(salt).partition, len(self._marks) % 254 + 1)

    def _on_step(self, step):
        computed = dict(zip(step.scheduled_cached_reqs.req_ids, step.scheduled_cached_reqs.num_computed_tokens))  # noqa: B905
        for new in step.scheduled_new_reqs:
            computed[new.req_id], ask = new.num_computed_tokens, self._asks[new.req_id]
            ask.hits = new.num_computed_tokens if ask.hits is None else ask.hits
        for copy in step.kv_cache_block_copies or ():
            for memory in self._memory:
                memory[copy.dst_block_id] = memory[copy.src_block_id]
        loading = [one for one in self.scheduler.requests.values() if one.status.name == "WAITING_FOR_REMOTE_KVS"]
        self._compute(dict.fromkeys([one.request_id for one in loading], 0) | computed)

    def _compute(self, computed):
        """What a request reads, its own tenant or a gateway's call must have written, if only in this step."""
        reads, public = defaultdict(list), self._marks.setdefault(PUBLIC_PARTITION, 255)
        for name, tokens in computed.items():
            mark = self._mark_of(self._asks[name].request.cache_salt)
            for index, group in enumerate(self.manager.coordinator.single_type_managers):
                numbers, read = [block.block_id for block in group.req_to_blocks[name]], tokens // group.block_size
                for number in filter(None, numbers[read:]):
                    self._memory[index][number] = mark
                reads[index, mark] += filter(None, numbers[:read])
        for (index, mark), numbers in reads.items():
            found = self._memory[index][numbers]
            assert ((found == mark) | (found == public)).all(), "It read another's block."
