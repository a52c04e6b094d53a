"""What the demo prints: its tenants' keys, and requests to paste."""

import json
import shlex

_TOUR = """\
kvfence is listening on {url}
{engine}

Paste this into another terminal, and read each reply's Cache-Status header:
tenant_a misses, its repeat is a hit, and tenant_b's identical request misses.

export KEY_A={key_a} KEY_B={key_b}
{curl_a}
{curl_a}
{curl_b}

The keys last until you press Ctrl-C. Each request's audit record follows.
"""


def tour(*, url: str, upstream: str | None, model: str, key_a: str, key_b: str) -> str:
    simulated = "The engine is simulated: it has a prefix cache, but no model. Use --upstream URL for a real one."
    return _TOUR.format(
        url=url,
        engine=f"The engine is {upstream}" if upstream else simulated,
        key_a=key_a,
        key_b=key_b,
        curl_a=_curl(url, model, "KEY_A"),
        curl_b=_curl(url, model, "KEY_B"),
    )


def _curl(url: str, model: str, key_variable: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 32}
    # The model's name is the upstream's text, and this line is run by a shell.
    data = shlex.quote(json.dumps(body))
    return f"curl -sSi -w '\\n\\n' {url}/v1/chat/completions -H \"Authorization: Bearer ${key_variable}\" -d {data}"
