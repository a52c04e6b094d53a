import pytest

from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL
from kvfence.semantic.meaning.entailment import EntailmentModel
from kvfence.semantic.meaning.local import LocalEmbedder


@pytest.fixture(scope="package")
def embedder():
    return LocalEmbedder(DEFAULT_MODEL)


@pytest.fixture(scope="package")
def model():
    return EntailmentModel(DEFAULT_ENTAILMENT_MODEL)
