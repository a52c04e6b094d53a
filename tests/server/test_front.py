"""Browsers and proxies in front of the gateway."""

import pytest

from kvfence.errors import ConfigError
from kvfence.settings import load_settings
from tests.support.gateway import CHAT

APP = "https://app.example.com"


def preflight(gateway, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    return gateway.http.options(CHAT, headers={"origin": origin, **asked})


async def test_a_listed_origin_may_call_and_read_the_gateways_headers(start):
    gateway = await start(cors_origins="http://localhost:3000, HTTPS://app.example.com:443/")
    allowed = await preflight(gateway, APP)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, APP)
    for tenant in ("a", "nobody"):
        headers = (await gateway.post(tenant=tenant, headers={"origin": APP})).headers
        assert headers["access-control-allow-origin"] == APP
        assert "cache-status" in headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in (await preflight(gateway, "https://other.example.com")).headers


async def test_no_origin_may_by_default(gateway):
    for reply in (await preflight(gateway, APP), await gateway.post(headers={"origin": APP})):
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("trusted", "forwarded_for", "address"),
    [
        ("", "203.0.113.7", "127.0.0.1"),
        ("10.0.0.0/8", "203.0.113.7", "127.0.0.1"),
        ("127.0.0.1", "198.51.100.1, 203.0.113.7", "203.0.113.7"),
        ("127.0.0.0/8, 10.0.0.0/8", "198.51.100.1, 203.0.113.7:4711, 10.1.2.3", "203.0.113.7"),
        ("127.0.0.1", "[2001:db8::1]:443", "2001:db8::1"),
        ("127.0.0.1", "203.0.113.7, <script>", "127.0.0.1"),
        ("127.0.0.1", "", "127.0.0.1"),
    ],
)
async def test_the_client_is_the_first_stranger_from_the_right(start, trusted, forwarded_for, address):
    gateway = await start(trusted_proxies=trusted)
    reply = await gateway.post(headers={"x-forwarded-for": forwarded_for})
    assert (await gateway.record_of(reply))["client_address"] == address


@pytest.mark.parametrize(("name", "value"), [("CORS_ORIGINS", "app.example.com"), ("TRUSTED_PROXIES", "10.0.0.0/80")])
def test_a_bad_value_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(f"KVFENCE_{name}", value)
    with pytest.raises(ConfigError, match=f"KVFENCE_{name} must list"):
        load_settings()
