"""The admin API of a running gateway, and its commands."""

import asyncio
import os
import subprocess
import sys

from tests.support.gateway import ADMIN_KEY, eventually


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def sign_up(gateway, name, **settings):
    """Returns the headers of the new tenant's first key."""
    created = await gateway.admin("PUT", f"/tenants/{name}", json=settings)
    assert created.status_code == 201, created.text
    return bearer((await gateway.admin("POST", f"/tenants/{name}/keys")).json()["key"])


async def issue(gateway, tenant, **fields):
    """Returns the new key's id and its headers."""
    issued = await gateway.admin("POST", f"/tenants/{tenant}/keys", json=fields)
    assert issued.status_code == 201, issued.text
    return issued.json()["id"], bearer(issued.json()["key"])


async def usage_of(gateway, **query):
    reply = await gateway.admin("GET", "/usage", params=query)
    return reply.json()["data"] if reply.status_code == 200 else []


async def rows_once(gateway, requests, **query):
    async def counted():
        rows = await usage_of(gateway, **query)
        return sum(row["requests"] for row in rows) == requests and rows

    return await eventually(counted)


async def kvfence(*arguments, **settings):
    variables = {f"KVFENCE_{name.upper()}": str(value) for name, value in {"admin_key": ADMIN_KEY, **settings}.items()}
    command = [sys.executable, "-m", "kvfence", *map(str, arguments)]
    return await asyncio.to_thread(subprocess.run, command, env=os.environ | variables, capture_output=True, text=True)
