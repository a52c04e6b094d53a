import os

import pytest

from tests.support.gateway import key_of


@pytest.fixture
async def gateway(start, monkeypatch):
    """Found by clients as users point them at it. A field that would be dropped is refused, so that a test sees it."""
    gateway = await start(sanitize={"unknown_fields": "reject"})
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", gateway.url + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", key_of("a"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return gateway
