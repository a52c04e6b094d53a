"""The models that a policy names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvfence.semantic.embedders import Embedder
    from kvfence.semantic.meaning.judge import Judge

WARNING_FIX = "Set embedder.entailment_model to a folder or to null; or to that name, to try again and see why."


@dataclass(frozen=True, slots=True)
class SemanticModels:
    embedder: "Embedder"
    judge: "Judge"
    warning: str | None
    """Why there is no entailment model, though the policy did not turn it off."""
