import pytest

from kvfence.meaning.local import LocalEmbedder
from kvfence.policy import DEFAULT_MODEL


@pytest.fixture(scope="package")
def embedder():
    return LocalEmbedder(DEFAULT_MODEL)
