"""Loads the embedder that the policy names. The semantic extra is imported only if the policy needs it."""

from typing import TYPE_CHECKING

from kvfence.errors import ConfigError
from kvfence.policy.models import Policy
from kvfence.upstream.routing import Router

if TYPE_CHECKING:
    from kvfence.cache.semantic.embedders import Embedder

_INSTALL = "`semantic` in cache_policy needs the semantic extra. In kvfence's checkout, run: pip install '.[semantic]'"


class Embedders:
    """Keeps a local model for the next reload."""

    def __init__(self) -> None:
        self._local: dict[str, Embedder] = {}

    def of(self, policy: Policy, router: Router) -> "Embedder | None":
        if not any(section.semantic for section in policy.cache_policy.values()):
            return None
        try:
            return self._load(policy, router)
        except ImportError:
            raise ConfigError(_INSTALL) from None
        except ConfigError as error:
            raise ConfigError(f"embedder.model {str(error).removeprefix('embedder.model ').rstrip('.')}.") from None

    def _load(self, policy: Policy, router: Router) -> "Embedder":
        import kvfence.cache.semantic.engine  # noqa: F401  (here, so that no request waits for the import)
        from kvfence.cache.semantic.embedders import RemoteEmbedder
        from kvfence.meaning.local import LocalEmbedder

        model = policy.embedder.model
        for upstream in router.upstreams:
            if upstream.name == policy.embedder.upstream:
                return RemoteEmbedder(upstream, model)
        if model not in self._local:
            self._local = {model: LocalEmbedder(model)}
        return self._local[model]
