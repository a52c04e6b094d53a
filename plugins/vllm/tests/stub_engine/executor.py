"""An executor with one worker, which has vLLM's own KV cache tensors, and answers every step with the same token."""

import dataclasses
from concurrent.futures import Future
from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.utils import allocate_kv_cache

from stub_engine.model import layer_config_of, layers_of, spec_of

TOKEN = 100
_NEEDS_INDEXES = any(field.name == "req_id_to_index" for field in dataclasses.fields(ModelRunnerOutput))


class StubWorker:
    def __init__(self, config):
        self.vllm_config, self.device = config, torch.device("cpu")
        self.on_step = lambda step: None
        self.has_slow_reader = False
        self._lengths, self._unread = {}, set()

    def get_kv_cache_spec(self):
        return layers_of(self.vllm_config.additional_config["layout"], spec_of)

    def get_kv_cache_layer_configs(self):
        return layers_of(self.vllm_config.additional_config["layout"], layer_config_of)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_supported_tasks(self):
        return ("generate",)

    def determine_available_memory(self):
        return 2**30

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0, encoder=0)

    def initialize_from_config(self, configs):
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(configs[0], self.device, layout)
        self.model_runner = SimpleNamespace(kv_caches=list(self.caches.values()), kv_cache_config=configs[0])

    def execute_model(self, step):
        self.on_step(step)
        for name in step.finished_req_ids:
            self._lengths.pop(name, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            computed[request.req_id] = request.num_computed_tokens
            self._lengths.setdefault(request.req_id, len(request.prompt_token_ids))
        sampled = [self._sample(name, computed[name] + count) for name, count in step.num_scheduled_tokens.items()]
        names = list(step.num_scheduled_tokens)
        indexes = {"req_id_to_index": {name: index for index, name in enumerate(names)}} if _NEEDS_INDEXES else {}
        transfers = self._finish_transfers(step.kv_connector_metadata)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=transfers, **indexes)

    def sample_tokens(self, grammar_output):
        return None

    def _sample(self, name, computed):
        if computed < self._lengths[name]:
            return []
        self._lengths[name] = computed + 1
        return [TOKEN]

    def _finish_transfers(self, metadata):
        """Native offload's and NIXL's transfers end in the step in which they start, unless the reader is slow."""
        if hasattr(metadata, "load_jobs"):
            jobs = OffloadingWorkerMetadata(
                completed_jobs=dict.fromkeys([*metadata.load_jobs, *metadata.store_jobs], 1)
            )
            loaded = {job.req_id for job in metadata.load_jobs.values()}
            return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=jobs)
        if hasattr(metadata, "reqs_to_send"):
            self._unread |= set(metadata.reqs_to_send)
            read, self._unread = (set(), self._unread) if self.has_slow_reader else (self._unread, set())
            loaded = {name for name, load in metadata.reqs_to_recv.items() if any(load.local_block_ids)}
            return KVConnectorOutput(finished_sending=read, finished_recving=loaded)


class StubExecutor(Executor):
    def _init_executor(self):
        self.worker = StubWorker(self.vllm_config)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if callable(method):
            return [method(self.worker, *args)]
        return [getattr(self.worker, method)(*args) if hasattr(self.worker, method) else None]

    def execute_model(self, scheduler_output, non_block=False):
        self._output = Future()
        self._output.set_result(self.worker.execute_model(scheduler_output))
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def get_kv_connector_handshake_metadata(self):
        """With any, NIXL's connector would listen on a fixed port."""
        return []

    def check_health(self):
        pass

    @classmethod
    def supports_async_scheduling(cls):
        return True
