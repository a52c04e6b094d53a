"""Loads the embedder and the entailment model. The `semantic` extra is imported only when a model is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from kvfence.errors import ConfigError
from kvfence.policy.models import EmbedderPolicy, Policy
from kvfence.semantic.meaning.weights import BUILT_IN, Weights
from kvfence.semantic.models import SemanticModels
from kvfence.upstream.routing import Router

if TYPE_CHECKING:
    from kvfence.semantic.embedders import Embedder
    from kvfence.semantic.meaning.entailment import EntailmentModel
    from kvfence.semantic.meaning.local import LocalEmbedder


@contextmanager
def semantic_extra() -> Iterator[None]:
    try:
        yield
    except ImportError:
        fix = "In kvfence's checkout, run: pip install '.[semantic]'"
        raise ConfigError(f"The semantic cache needs the semantic extra. {fix}") from None


def load_embedder(name: str, setting: str) -> "LocalEmbedder":
    from kvfence.semantic.meaning.local import LocalEmbedder

    try:
        return LocalEmbedder(name)
    except ConfigError as error:
        raise ConfigError(f"{setting} {error}.") from None


def load_entailment(name: str, setting: str) -> "EntailmentModel":
    from kvfence.semantic.meaning.entailment import EntailmentModel

    try:
        return EntailmentModel(name)
    except ConfigError as error:
        raise ConfigError(f"{setting} {error}. Set it to null to do without.") from None


class ModelLoader:
    """Caches the local models, and a failure to load the default, so that a key revocation never waits for the hub."""

    def __init__(self) -> None:
        self._load_embedder = lru_cache(1)(load_embedder)
        self._load_entailment = lru_cache(1)(load_entailment)
        self._warning: str | None = None

    def of(self, policy: Policy, router: Router) -> SemanticModels | None:
        if not policy.uses_semantic_cache:
            return None
        with semantic_extra():
            from kvfence.semantic.meaning.judge import Judge

            weights = Weights.load(Path(policy.embedder.weights or BUILT_IN), "embedder.weights")
            embedder, (entailment, warning) = self._embedder(policy.embedder, router), self._entailment(policy.embedder)
            return SemanticModels(embedder, Judge(weights, entailment, embedder.identity), warning)

    def _entailment(self, section: EmbedderPolicy) -> "tuple[EntailmentModel | None, str | None]":
        """Returns the model or a warning. The default may fail to load, so that a policy can work without the hub."""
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
        import kvfence.semantic.search  # noqa: F401  (here, so that no request waits for the import)
        from kvfence.semantic.embedders import RemoteEmbedder

        for upstream in router.upstreams:
            if upstream.name == section.upstream:
                return RemoteEmbedder(upstream, section.model)
        return self._load_embedder(section.model, "embedder.model")
