"""Tests against a real vLLM, started with --enable-prompt-tokens-details, at KVFENCE_TEST_VLLM_URL."""

import os
import random

import httpx
import pytest

WORDS = ["river", "stone", "window", "paper", "garden", "silver", "morning", "engine", "yellow", "market"]


@pytest.fixture(scope="session")
def vllm_url():
    return os.environ.get("KVFENCE_TEST_VLLM_URL") or pytest.skip("KVFENCE_TEST_VLLM_URL is not set")


@pytest.fixture(scope="session")
def model(vllm_url):
    return httpx.get(vllm_url + "/v1/models").json()["data"][0]["id"]


@pytest.fixture
def _small_vocabulary():
    """A real engine's is read as in production."""


@pytest.fixture
async def gateway(start, vllm_url, redis_url):
    return await start(main={"url": vllm_url}, cache={"ttl_seconds": 10**8}, redis_url=redis_url)


@pytest.fixture
def long_text():
    """New to the engine at each run."""
    return " ".join(random.choices(WORDS, k=600))


@pytest.fixture
def pooling_url(request):
    """A vLLM with an embedding model, or with a cross-encoder."""
    name = f"KVFENCE_TEST_VLLM_{request.param}_URL"
    return os.environ.get(name) or pytest.skip(f"{name} is not set")
