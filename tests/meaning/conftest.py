import pytest

from kvfence.meaning import DEFAULT_MODEL
from kvfence.meaning.local import LocalEmbedder


@pytest.fixture(scope="package")
def embedder():
    return LocalEmbedder(DEFAULT_MODEL)
