"""The models that a policy names."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from kvfence.meaning.loading import load_embedder, load_entailment, semantic_extra
from kvfence.policy.models import EmbedderPolicy, Policy
from kvfence.upstream.routing import Router

if TYPE_CHECKING:
    from kvfence.cache.semantic.embedders import Embedder
    from kvfence.meaning.entailment import EntailmentModel


@dataclass(frozen=True, slots=True)
class Models:
    embedder: "Embedder"
    entailment: "EntailmentModel | None"
    warning: str | None
    """Why there is no entailment model, though the policy did not turn it off."""


class ModelLoader:
    """Keeps the local models for the next reload, and a warning too: revoking a key must not wait for the hub."""

    def __init__(self) -> None:
        self._load_embedder = lru_cache(1)(load_embedder)
        self._load_entailment = lru_cache(1)(load_entailment)

    def of(self, policy: Policy, router: Router) -> Models | None:
        if not any(section.semantic for section in policy.cache_policy.values()):
            return None
        section, is_named = policy.embedder, "entailment_model" in policy.embedder.model_fields_set
        with semantic_extra():
            embedder = self._embedder(section, router)
            entailment, warning = self._load_entailment(section.entailment_model, "embedder.entailment_model", is_named)
        return Models(embedder, entailment, warning)

    def _embedder(self, section: EmbedderPolicy, router: Router) -> "Embedder":
        import kvfence.cache.semantic.engine  # noqa: F401  (here, so that no request waits for the import)
        from kvfence.cache.semantic.embedders import RemoteEmbedder

        for upstream in router.upstreams:
            if upstream.name == section.upstream:
                return RemoteEmbedder(upstream, section.model)
        return self._load_embedder(section.model, "embedder.model")
