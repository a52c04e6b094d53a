"""The parts of a vLLM core that the plugin touches, in miniature. Each block records what was written to it."""

import secrets
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

from kvfence.auth.scope import labelled_salt
from kvfence_vllm.core import CorePlugin

BLOCK_TOKENS = 16
FAR_OFF = 10**10


def partition_of(tenant):
    return tenant.encode().hex().rjust(16, "0")


def salt_of(tenant, weight=1, reserved_blocks=0, expires=FAR_OFF, generation=0):
    secret = f"{tenant}/{generation}".encode().ljust(32)
    return labelled_salt(secret, partition_of(tenant), expires, weight, reserved_blocks * BLOCK_TOKENS)


@dataclass(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    block_hash: object = None
    prev_free_block: object = None
    content: object = None


class FreeQueue:
    def __init__(self):
        self.blocks = OrderedDict()

    @property
    def num_free_blocks(self):
        return len(self.blocks)

    def remove(self, block):
        del self.blocks[block]
        block.prev_free_block = None

    def append(self, block):
        assert block not in self.blocks
        self.blocks[block], block.prev_free_block = None, self

    def prepend_n(self, blocks):
        for block in reversed(blocks):
            self.append(block)
            self.blocks.move_to_end(block, last=False)


class Pool:
    hash_block_size = BLOCK_TOKENS

    def __init__(self, size):
        self.blocks, self.free_block_queue, self.cached = [Block(n) for n in range(size + 1)], FreeQueue(), {}
        self.free_block_queue.prepend_n(self.blocks[1:])

    def get_num_free_blocks(self):
        return self.free_block_queue.num_free_blocks

    def get_new_blocks(self, count):
        assert count <= self.get_num_free_blocks()
        taken = list(self.free_block_queue.blocks)[:count]
        self.evict_blocks({block.block_id for block in taken})
        for block in taken:
            assert block.ref_cnt == 0
            self.free_block_queue.remove(block)
            block.ref_cnt = 1
        return taken

    def touch(self, blocks):
        for block in blocks:
            if block.ref_cnt == 0:
                self.free_block_queue.remove(block)
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            block.ref_cnt -= 1
            if block.ref_cnt == 0 and block.block_hash:
                self.free_block_queue.append(block)
            elif block.ref_cnt == 0:
                self.free_block_queue.prepend_n([block])

    def reset_prefix_cache(self):
        self.evict_blocks(range(len(self.blocks)))
        return True

    def evict_blocks(self, numbers):
        for block in map(self.blocks.__getitem__, numbers):
            self.cached.pop(block.block_hash, None)
            block.block_hash = None


@dataclass(eq=False)
class Request:
    """It holds `length` blocks, and takes `stride` more in each of `growth` steps. The last is never full."""

    cache_salt: str | None
    length: int
    prompt: str = field(default_factory=secrets.token_hex)
    growth: int = 0
    stride: int = 1
    blocks: list = field(default_factory=list)
    hits: int | None = None
    preemptions: int = 0

    @property
    def num_tokens(self):
        return self.length * BLOCK_TOKENS - 1

    @property
    def num_computed_tokens(self):
        return len(self.blocks) * BLOCK_TOKENS

    @property
    def contents(self):
        return [(self.cache_salt, self.prompt, index) for index in range(self.length)]


class FullAttentionManager:
    block_size = BLOCK_TOKENS


class Manager:
    enable_caching = True

    def __init__(self, size):
        self.block_pool = Pool(size)
        self.coordinator = SimpleNamespace(single_type_managers=[FullAttentionManager()])

    def hits_of(self, request):
        found = [*map(self.block_pool.cached.get, request.contents[:-1]), None]
        return found[: found.index(None)]

    def allocate_slots(self, request, new_computed_blocks=None):
        pool, hits = self.block_pool, new_computed_blocks.blocks[0] if new_computed_blocks else []
        new = request.length - len(request.blocks) - len(hits)
        if new + sum(block.ref_cnt == 0 for block in hits) > pool.get_num_free_blocks():
            return None
        pool.touch(hits)
        request.blocks += [*hits, *pool.get_new_blocks(new)]
        for block, content in zip(request.blocks[-new:], request.contents[-new:], strict=True):
            block.content = content
        for block in request.blocks[:-1]:
            if not block.block_hash and pool.cached.setdefault(block.content, block) is block:
                block.block_hash = block.content
        return request.blocks


class Scheduler:
    __module__ = "vllm.stand_in"
    connector = None
    max_num_scheduled_tokens = 12 * BLOCK_TOKENS

    def __init__(self, size):
        self.kv_cache_manager, self.running, self.waiting = Manager(size), [], deque()

    def add_request(self, request):
        self.waiting.append(request)

    def step(self):
        """Ends the requests that are done, grows the rest, and admits from the head of the queue."""
        for request in [one for one in self.running if not one.growth]:
            self.end(request)
        self.schedule()

    def schedule(self):
        if self._grow():
            self._admit()

    def end(self, request):
        (self.running if request in self.running else self.waiting).remove(request)
        self.kv_cache_manager.block_pool.free_blocks(reversed(request.blocks))
        request.blocks = []

    def _grow(self):
        index, before = 0, len(self.running)
        while index < len(self.running):
            request = self.running[index]
            request.length, request.growth, index = request.length + request.stride, request.growth - 1, index + 1
            while self.kv_cache_manager.allocate_slots(request) is None:
                self.end(victim := self.running[-1])
                victim.preemptions += 1
                self.waiting.appendleft(victim)
                if victim is request:
                    return False
        return len(self.running) == before

    def _admit(self):
        while self.waiting:
            request, hits = self.waiting[0], self.kv_cache_manager.hits_of(self.waiting[0])
            if not self.kv_cache_manager.allocate_slots(request, new_computed_blocks=SimpleNamespace(blocks=[hits])):
                return
            assert self.waiting.popleft() is request
            request.hits = len(hits) if request.hits is None else request.hits
            self.running.append(request)


class Core:
    def __init__(self, size=48):
        self.scheduler, self.structured_output_manager = Scheduler(size), SimpleNamespace()
        self.pool = self.scheduler.kv_cache_manager.block_pool
        model = SimpleNamespace(runner_type="generate", max_model_len=16 * BLOCK_TOKENS)
        self.vllm_config = SimpleNamespace(speculative_config=None, model_config=model)
        self.model_runner, self.device = SimpleNamespace(_zero_block_ids=self._zero), SimpleNamespace(type="cpu")
        self.asleep = False

    def with_plugin(self):
        self.plugin = CorePlugin(self)
        return self

    def is_sleeping(self):
        return self.asleep

    def collective_rpc(self, function, args=()):
        return [function(self, *args)]

    def run(self, *requests):
        """Returns how many blocks each found cached."""
        for request in requests:
            self.scheduler.add_request(request)
        for _ in range(10_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return [request.hits for request in requests]
            self.scheduler.step()
        raise AssertionError("The engine is stuck.")

    def resident(self, tenant):
        return self.plugin.status()["resident_tokens"].get(partition_of(tenant), 0) // BLOCK_TOKENS

    def blocks_written_by(self, tenant):
        return [one for one in self.pool.blocks if one.content and partition_of(tenant) in (one.content[0] or "")]

    def _zero(self, numbers):
        for number in numbers:
            self.pool.blocks[number].content = None
