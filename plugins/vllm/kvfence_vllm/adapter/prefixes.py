"""Lets tenants read the blocks of public prefixes.

A tenant's request keeps its salted hashes, so whatever it writes is private, be it a block or a checkpoint. Only while
vLLM looks for hits do the public hashes stand in for the first of them.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from kvfence_vllm.adapter.pool import PartitionedPool
from kvfence_vllm.guard import Guard
from kvfence_vllm.label import PUBLIC_PARTITION, call_id_of, new_salt
from kvfence_vllm.public import Call, Catalog, Sizes

_LOOKUPS = ("get_computed_blocks", "get_computed_blocks_for_connector")
_FIRST_LOOK_TOKENS = 64


@dataclass
class _Reader:
    call_id: str
    hashes: list[bytes]
    """The public hashes of the request's first blocks."""
    is_counted: bool = False


class _Resalted:
    """A request as vLLM's hasher would see it under another salt, and with fewer tokens."""

    def __init__(self, request: Any, salt: str) -> None:
        self._request, self.cache_salt, self.num_tokens = request, salt, 0
        self.block_hashes: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


class PublicPrefixes:
    def __init__(self, core: Any, pool: PartitionedPool, room_blocks: int, guard: Guard) -> None:
        scheduler, self._hasher = core.scheduler, core.request_block_hasher
        self._pool, self._guard, self._manager = pool, guard, scheduler.kv_cache_manager
        self._hash_tokens, block = self._manager.block_pool.hash_block_size, scheduler.block_size
        self._overhang = 1 + getattr(scheduler, "num_hash_lookahead_tokens", 0)
        room_tokens = max(room_blocks, 0) // pool.layout.blocks_to_keep(block) * block
        self.catalog = Catalog(Sizes(room_tokens, block, pool.layout.checkpoint_stride(block)), pool.unpin)
        self._salt = new_salt(PUBLIC_PARTITION, 0)
        """It never leaves this core, and has expired, so of what a call computes only the pinned blocks stay."""
        self._calls: dict[Any, Call] = {}
        lookups = {name: getattr(self._manager, name) for name in _LOOKUPS}
        self._preprocess, self._add_request = core.preprocess_add_request, scheduler.add_request
        self._schedule, self._reset = scheduler.schedule, self._manager.reset_prefix_cache
        core.preprocess_add_request, scheduler.add_request = self.preprocess, self.add_request
        scheduler.schedule, self._manager.reset_prefix_cache = self.schedule, self.reset_prefix_cache
        for name, look_up in lookups.items():
            setattr(self._manager, name, functools.partial(self.look_up, look_up))

    def preprocess(self, sent: Any, *args: Any, **options: Any) -> Any:
        """It runs on the core's input thread, where vLLM hashes too."""
        call_id, call = call_id_of(sent.cache_salt), self._guard.run(self._cut, sent)
        request, *rest = self._preprocess(sent, *args, **options)
        request.kvfence_call = call
        request.kvfence_reader = call_id and self._guard.run(self._reader_of, request, call_id)
        return request, *rest

    def add_request(self, request: Any, *args: Any, **options: Any) -> None:
        if call := getattr(request, "kvfence_call", None):
            self._calls[request] = call
            self._guard.run(self.catalog.begin, call, time.time())
        self._add_request(request, *args, **options)

    def schedule(self, *args: Any, **options: Any) -> Any:
        step = self._schedule(*args, **options)
        if self._calls:
            self._guard.run(self._pin_new_blocks)
        return step

    def look_up(self, look_up: Callable[..., Any], request: Any, *args: Any, **options: Any) -> Any:
        reader = getattr(request, "kvfence_reader", None)
        if not (reader and self._guard.run(self._drop_withdrawn, reader)):
            return look_up(request, *args, **options)
        private = request.block_hashes
        request.block_hashes = reader.hashes + private[len(reader.hashes) :]
        try:
            found = look_up(request, *args, **options)
        finally:
            request.block_hashes = private
        self._guard.run(self._count, reader, found, request.cache_salt)
        return found

    def reset_prefix_cache(self, *args: Any, **options: Any) -> Any:
        """vLLM resets only a pool with no block in use, so this is done even after a fault."""
        Guard("public prefixes").run(self.catalog.release_all)
        return self._reset(*args, **options)

    def _cut(self, sent: Any) -> Call | None:
        """vLLM keeps a window or a state at the last whole block before a prompt's end."""
        if sent.mm_features or not (call := self.catalog.call_for(sent.cache_salt, sent.prompt_token_ids)):
            return None
        sent.cache_salt, sent.prompt_token_ids = self._salt, sent.prompt_token_ids[: call.checkpoint + self._overhang]
        if hasattr(sent, "block_hashes"):
            sent.block_hashes = None
        return call

    def _reader_of(self, request: Any, call_id: str) -> _Reader:
        """vLLM's own hasher says what is equal, adapters and media included. It is stopped soon after they part."""
        view, owners = _Resalted(request, self._salt), self.catalog.owners
        hashes = view.block_hashes
        while owners and view.num_tokens < request.num_prompt_tokens and (not hashes or hashes[-1] in owners):
            view.num_tokens = min(view.num_tokens * 5 // 4 + _FIRST_LOOK_TOKENS, request.num_prompt_tokens)
            hashes += self._hasher(view)
        return _Reader(call_id, list(takewhile(owners.__contains__, hashes)))

    def _drop_withdrawn(self, reader: _Reader) -> bool:
        while reader.hashes and reader.hashes[-1] not in self.catalog.owners:
            reader.hashes.pop()
        return bool(reader.hashes)

    def _count(self, reader: _Reader, found: Any, salt: str) -> None:
        """A request is looked up again while it waits, and after a preemption."""
        if not reader.is_counted and (tokens := min(found[1], len(reader.hashes) * self._hash_tokens)):
            self.catalog.count_reuse(reader.call_id, self.catalog.owners[reader.hashes[-1]], tokens, salt)
        reader.is_counted = True

    def _pin_new_blocks(self) -> None:
        """Each block that this step will fill has its hash by now, and none of them has been freed."""
        for request, call in list(self._calls.items()):
            if request.is_finished() or not call.rendering.has_room:
                del self._calls[request]
            elif request.status.name == "RUNNING":
                self._pin(request, call)

    def _pin(self, request: Any, call: Call) -> None:
        pinned, held = call.rendering.blocks, self._manager.get_blocks(request.request_id).blocks
        cached = (one for group in held for one in group if one.block_hash and one.block_hash not in pinned)
        new = {one.block_hash: one.block_id for one in cached if one.block_hash_num_tokens <= call.checkpoint}
        self._pool.pin(new.values())
        pinned.update(new)
        if request.num_computed_tokens >= request.num_prompt_tokens:
            self.catalog.complete(
                self._calls.pop(request), request.block_hashes[: call.checkpoint // self._hash_tokens]
            )
