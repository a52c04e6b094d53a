"""Loads the local models. The semantic extra is imported only when one is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kvfence.errors import ConfigError

if TYPE_CHECKING:
    from kvfence.meaning.entailment import EntailmentModel
    from kvfence.meaning.local import LocalEmbedder


@contextmanager
def semantic_extra() -> Iterator[None]:
    try:
        yield
    except ImportError:
        fix = "In kvfence's checkout, run: pip install '.[semantic]'"
        raise ConfigError(f"The semantic cache needs the semantic extra. {fix}") from None


def load_embedder(name: str, setting: str) -> "LocalEmbedder":
    from kvfence.meaning.local import LocalEmbedder

    try:
        return LocalEmbedder(name)
    except ConfigError as error:
        raise ConfigError(f"{setting} {error}.") from None


def load_entailment(name: str, setting: str) -> "EntailmentModel":
    from kvfence.meaning.entailment import EntailmentModel

    try:
        return EntailmentModel(name)
    except ConfigError as error:
        raise ConfigError(f"{setting} {error}. Set it to null to do without.") from None
