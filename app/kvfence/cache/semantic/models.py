"""The models that a policy names."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from kvfence.errors import ConfigError
from kvfence.meaning.loading import load_embedder, load_entailment, semantic_extra
from kvfence.policy.models import EmbedderPolicy, Policy
from kvfence.upstream.routing import Router

if TYPE_CHECKING:
    from kvfence.cache.semantic.embedders import Embedder
    from kvfence.meaning.entailment import EntailmentModel

WARNING_FIX = "Set embedder.entailment_model to a folder or to null; or to that name, to try again and see why."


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
        self._warning: str | None = None

    def of(self, policy: Policy, router: Router) -> Models | None:
        if not any(section.semantic for section in policy.cache_policy.values()):
            return None
        with semantic_extra():
            return Models(self._embedder(policy.embedder, router), *self._entailment(policy.embedder))

    def _entailment(self, section: EmbedderPolicy) -> "tuple[EntailmentModel | None, str | None]":
        """A policy that names only a folder or an upstream needs no hub, so the default may be missing."""
        name, is_default = section.entailment_model, "entailment_model" not in section.model_fields_set
        if name is None:
            return None, None
        if is_default and self._warning:
            return None, self._warning
        try:
            return self._load_entailment(name, "embedder.entailment_model"), None
        except ConfigError:
            if not is_default:
                raise
        self._warning = f"The default entailment model, {name}, cannot be loaded. Fewer rewordings will hit."
        return None, self._warning

    def _embedder(self, section: EmbedderPolicy, router: Router) -> "Embedder":
        import kvfence.cache.semantic.engine  # noqa: F401  (here, so that no request waits for the import)
        from kvfence.cache.semantic.embedders import RemoteEmbedder

        for upstream in router.upstreams:
            if upstream.name == section.upstream:
                return RemoteEmbedder(upstream, section.model)
        return self._load_embedder(section.model, "embedder.model")
