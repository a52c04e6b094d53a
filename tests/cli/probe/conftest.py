import random

import pytest


@pytest.fixture
def _seeded(monkeypatch):
    class Seeded(random.Random):
        def __init__(self, seed=0):
            super().__init__(seed)

    monkeypatch.setattr(random, "Random", Seeded)
