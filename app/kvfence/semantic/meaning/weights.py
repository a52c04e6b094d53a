"""The learned weights, as a JSON file. `kvfence calibrate --fit` writes one."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from kvfence.errors import ConfigError

BUILT_IN = Path(__file__).with_name("weights.json")
MAX_BYTES = 16 * 2**20


class Basis(StrEnum):
    """What a score is made from. Each has the features of the one before it, but for the screen."""

    SCREEN = "screen"
    """The wording and the cosine. It admits nothing, and only decides whether the model is worth running."""
    WORDING = "wording"
    ENTAILMENT = "entailment"
    MODELS = "models"


class Scorer(BaseModel):
    cut: FiniteFloat
    """The least score of a match."""
    weights: dict[str, FiniteFloat]

    def margin(self, features: dict[str, float]) -> float:
        return sum(self.weights.get(name, 0) * value for name, value in features.items()) - self.cut


class Weights(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    format: Literal[1]
    models: str
    """A digest of the two models that `Basis.SCREEN` and `Basis.MODELS` were fitted to."""
    scorers: Annotated[dict[Basis, Scorer], Field(min_length=len(Basis))]

    @classmethod
    def load(cls, path: Path, setting: str) -> Self:
        try:
            with path.open("rb") as file:
                return cls.model_validate(json.loads(file.read(MAX_BYTES)))
        except OSError as error:
            raise ConfigError(f"{setting} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError):
            raise ConfigError(f"{setting} is not a file that `kvfence calibrate --fit` wrote.") from None
