"""Gives each labelled salt a cache of compiled grammars of its own."""

import copy
import inspect
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from kvfence_vllm.guard import Guard, UnsupportedError
from kvfence_vllm.label import UNLABELLED, Label, label_of

MAX_CACHES = 64
CACHE_BYTES = 32 * 2**20
_WITHOUT_CACHE = ("GuidanceBackend", "LMFormatEnforcerBackend")


class GrammarCaches:
    def __init__(self, manager: Any, guard: Guard) -> None:
        self._manager, self._guard, self._create = manager, guard, manager._create_grammar
        self._backends: OrderedDict[tuple[Label, str, type], Any] = OrderedDict()
        self._lock = threading.Lock()
        is_known = list(inspect.signature(self._create).parameters) in (["request"], ["request", "backend"])
        if not (is_known and "_create_grammar" in manager.grammar_init.__code__.co_names):
            raise UnsupportedError("this vLLM compiles grammars in a way that it does not know")
        manager._create_grammar = self.create_grammar

    def create_grammar(self, request: Any, backend: Any = None) -> Any:
        """vLLM calls this from a pool of threads. Up to 0.34 the manager has one backend, and passes none."""
        shared = backend or self._manager.backend
        own = self._guard.run(self._backend_for, request.cache_salt, shared) or shared
        if backend:
            return self._create(request, own)
        manager = copy.copy(self._manager)
        manager.backend = own
        return type(manager)._create_grammar(manager, request)

    def drop(self, is_gone: Callable[[Label], bool]) -> None:
        with self._lock:
            for key in [key for key in self._backends if is_gone(key[0])]:
                del self._backends[key]

    def _backend_for(self, salt: str, shared: Any) -> Any:
        if (label := label_of(salt)) is UNLABELLED:
            return shared
        with self._lock:
            key = label, salt, type(shared)
            backend = self._backends[key] = self._backends.pop(key, None) or _with_empty_cache(shared)
            if len(self._backends) > MAX_CACHES:
                [(largest, _)] = Counter(one[0].partition for one in self._backends).most_common(1)
                del self._backends[next(one for one in self._backends if one[0].partition == largest)]
            return backend


def _with_empty_cache(shared: Any) -> Any:
    backend, kind = copy.copy(shared), type(shared).__name__
    compilers = {name: one for name, one in vars(shared).items() if type(one).__name__ == "GrammarCompiler"}
    if kind == "XgrammarBackend" and compilers:
        for name, compiler in compilers.items():
            vocabulary = compiler.compile_regex("a").tokenizer_info
            setattr(backend, name, type(compiler)(vocabulary, cache_limit_bytes=CACHE_BYTES // len(compilers)))
    elif kind == "OutlinesBackend" and hasattr(shared, "cache"):
        backend.cache = _NoCache()
    elif kind not in _WITHOUT_CACHE:
        raise UnsupportedError(f"it does not know what {kind} keeps")
    return backend


class _NoCache(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        pass
