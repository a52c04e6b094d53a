"""A small KV cache manager that is built like the engine's own, and has no memory behind it."""

import copy
import functools
import secrets
from types import SimpleNamespace
from typing import Any

from kvfence_vllm.adapter.pool import PartitionedPool, layout_of
from kvfence_vllm.adapter.scheduler import FairScheduling
from kvfence_vllm.guard import Guard

_PROMPT_BLOCKS = 3


def remember_arguments(manager_class: Any) -> None:
    """The manager's arguments change with nearly every release, so the scratch one takes those of the real one."""
    construct = manager_class.__init__

    @functools.wraps(construct)
    def remembering(manager: Any, *args: Any, **options: Any) -> None:
        manager.kvfence_arguments = options
        construct(manager, *args, **options)

    manager_class.__init__ = remembering


class ScratchEngine:
    """It stands in for an engine core, and calls the manager as vLLM's scheduler does, through the plugin's hooks."""

    def __init__(self, core: Any, prompts: int) -> None:
        """The pool has room for so many prompts."""
        real = core.scheduler.kv_cache_manager
        self.request_block_hasher, self._step_tokens = core.request_block_hasher, core.scheduler.block_size
        self._prompt_tokens = _PROMPT_BLOCKS * self._step_tokens + 1
        layout, config = layout_of(real, self._step_tokens), copy.copy(real.kv_cache_config)
        most = max(layout.blocks_to_keep(self._prompt_tokens), layout.blocks_to_run(self._prompt_tokens))
        config.num_blocks = 1 + prompts * most
        changes = {"kv_cache_config": config, "max_model_len": 2 * self._prompt_tokens, "metrics_collector": None}
        self._manager = manager = type(real)(**real.kvfence_arguments | changes)
        self.scheduler: Any = SimpleNamespace(
            kv_cache_manager=manager,
            block_size=self._step_tokens,
            max_num_scheduled_tokens=self._step_tokens,
            num_hash_lookahead_tokens=getattr(core.scheduler, "num_hash_lookahead_tokens", 0),
            requests={},
            running=[],
            add_request=lambda request: self.scheduler.requests.update({request.request_id: request}),
            schedule=self._schedule,
        )
        self.pool = PartitionedPool(manager.block_pool, layout_of(manager, self._step_tokens), Guard("its self-test"))
        FairScheduling(self.scheduler, self.pool)

    def cached_tokens(self, salt: str) -> int:
        self._manager.new_step_starts()
        return int(self._manager.get_computed_blocks(self._request(salt))[1])

    def start(self, salt: str) -> bool:
        """Computes the prompt under this salt, and keeps it running. Returns whether there was room for all of it."""
        self.scheduler.add_request(request := self._request(salt))
        while request.num_computed_tokens < request.num_prompt_tokens:
            if not self.scheduler.schedule(request):
                return False
        return True

    def finish_all(self) -> None:
        for request in self.scheduler.requests.values():
            self._manager.free(request)
        self.scheduler.requests.clear()
        self.scheduler.running.clear()

    def preprocess_add_request(self, sent: Any) -> tuple[Any, ...]:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        options = {"cache_salt": sent.cache_salt, "block_hasher": self.request_block_hasher}
        return (Request(secrets.token_hex(8), sent.prompt_token_ids, SamplingParams(max_tokens=1), None, **options),)

    def _schedule(self, request: Any) -> bool:
        from vllm.v1.request import RequestStatus

        self._manager.new_step_starts()
        tokens = min(self._step_tokens, request.num_prompt_tokens - request.num_computed_tokens)
        if self._manager.allocate_slots(request, tokens) is None:
            return False
        if request.status != RequestStatus.RUNNING:
            request.status = RequestStatus.RUNNING
            self.scheduler.running.append(request)
        request.num_computed_tokens += tokens
        return True

    def _request(self, salt: str) -> Any:
        sent = SimpleNamespace(cache_salt=salt, prompt_token_ids=[1] * self._prompt_tokens, mm_features=None)
        return self.preprocess_add_request(sent)[0]
