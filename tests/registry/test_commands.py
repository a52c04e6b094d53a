import asyncio
import csv
import json
import sys

import pytest

from kvfence.cli.main import main
from kvfence.server.listener import listening
from tests.support.admin import bearer, usage_of
from tests.support.gateway import ADMIN_KEY, ANY_PORT, MISS, chat, eventually


def exit_status():
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


async def test_a_tenants_life_from_the_command_line(launch, stack, tmp_path, monkeypatch, capsys):
    gateway = await launch(database_url=f"sqlite:///{tmp_path}/kvfence.db")
    url, name = await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT)), "acme/eu"
    monkeypatch.setenv("KVFENCE_ADMIN_KEY", ADMIN_KEY)

    async def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kvfence", *arguments, "--url", url])
        assert await asyncio.to_thread(exit_status) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return output.err if status else output.out

    await run("tenant", "add", name, "--plan", "pro", "cache_policy.max_bytes=1MiB", 'models=["m"]')
    assert "exists" in await run("tenant", "add", name, status=1)
    assert "did you mean ttl_seconds?" in await run("tenant", "set", name, "cache_policy.ttl_secs=5", status=1)
    changed = json.loads(await run("tenant", "set", name, "models=null", "limit_policy.weight=2"))
    assert changed["settings"] == {
        "plan": "pro",
        "cache_policy": {"max_bytes": "1MiB"},
        "limit_policy": {"weight": "2"},
    }
    headers = bearer((await run("key", "new", name, "--name", "ci")).strip())
    assert await gateway.status_of(chat(user="ann+1@example.com"), headers=headers) == MISS
    assert json.loads(await run("erase", name, "--user", "ann+1@example.com"))["entries"] == 1

    await run("tenant", "suspend", name)
    assert f"{name} pro suspended database" in " ".join((await run("tenant", "list")).split())
    await run("tenant", "resume", name)
    (row,) = await eventually(lambda: usage_of(gateway))
    assert (await run("usage")).split()[8:11] == [name, "1", "0"]
    assert next(csv.DictReader((await run("usage", "--csv", "--tenant", name)).splitlines()))["key_id"] == row["key_id"]
    assert f"{row['key_id']} {name} active never ci" in " ".join((await run("key", "list")).split())
    await run("key", "revoke", row["key_id"])
    assert (await gateway.post(headers=headers)).status_code == 401
    assert json.loads(await run("tenant", "remove", name))["tenant"] == name
    assert "There is no such tenant" in await run("tenant", "suspend", name, status=1)
