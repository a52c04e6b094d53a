import pytest

from kvfence.meaning.entailment import EntailmentModel
from kvfence.meaning.local import LocalEmbedder
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL


@pytest.fixture(scope="package")
def embedder():
    return LocalEmbedder(DEFAULT_MODEL)


@pytest.fixture(scope="package")
def model():
    return EntailmentModel(DEFAULT_ENTAILMENT_MODEL)
