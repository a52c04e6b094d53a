"""Gives each labelled salt a cache of compiled grammars of its own."""

import copy
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from kvfence_vllm.label import UNLABELLED, Label, label_of

MAX_CACHES = 64
CACHE_BYTES = 32 * 2**20


class GrammarCaches:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._backends: OrderedDict[tuple[Label, str], Any] = OrderedDict()
        self._lock = threading.Lock()
        manager._create_grammar = self.create_grammar

    def create_grammar(self, request: Any) -> Any:
        """vLLM calls this from a pool of threads."""
        manager, label = self._manager, label_of(request.cache_salt)
        if label is not UNLABELLED:
            manager = copy.copy(manager)
            manager.backend = self._backend_for(label, request.cache_salt)
        return type(manager)._create_grammar(manager, request)

    def drop(self, is_gone: Callable[[Label], bool]) -> None:
        with self._lock:
            for key in [key for key in self._backends if is_gone(key[0])]:
                del self._backends[key]

    def _backend_for(self, label: Label, salt: str) -> Any:
        with self._lock:
            backend = self._backends.pop((label, salt), None) or _with_empty_cache(self._manager.backend)
            self._backends[label, salt] = backend
            if len(self._backends) > MAX_CACHES:
                [(largest, _)] = Counter(one.partition for one, _ in self._backends).most_common(1)
                del self._backends[next(key for key in self._backends if key[0].partition == largest)]
            return backend


def _with_empty_cache(shared: Any) -> Any:
    """Only the xgrammar and outlines backends keep what they compile."""
    backend, kind = copy.copy(shared), type(shared).__name__
    if kind == "XgrammarBackend":
        vocabulary = shared.compiler.compile_regex("a").tokenizer_info
        backend.compiler = type(shared.compiler)(vocabulary, cache_limit_bytes=CACHE_BYTES)
    elif kind == "OutlinesBackend":
        backend.cache = _NoCache()
    return backend


class _NoCache(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        pass
