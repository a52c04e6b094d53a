import asyncio
import sqlite3
from contextlib import closing

from kvfence.auth.keys import digest_of
from tests.grpc.test_limits import EXHAUSTED, flavours
from tests.grpc.test_monthly import words
from tests.support.gateway import key_of


@flavours
async def test_a_keys_rights_apply_and_its_calls_are_billed(serve, flavour, tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_DATABASE_URL", f"sqlite:///{tmp_path}/kvfence.db")
    rights = {"name": "ci", "user": "ann", "models": ["m"], "limit_policy": {"cost_per_month": 1}}
    keys = [digest_of(key_of("a")), {"digest": digest_of(key_of("ci")), **rights}]
    served = await serve(flavour, {"tenants": {"a": {"keys": keys}}, "prices": {"*": {"prompt": 1000}}})
    assert await served.code("UnaryUnary", {"model": "other"}, tenant="ci") == "PERMISSION_DENIED"
    assert await served.code("UnaryUnary", words(150), tenant="ci") == "OK"
    assert await served.code("StreamUnary", words(50), words(50), tenant="ci") == "OK"
    await served.audit(3)
    assert await served.code("UnaryUnary", words(800), tenant="ci") == EXHAUSTED
    assert await served.code("UnaryUnary", words(800)) == "OK"
    await served.audit(5)
    await asyncio.to_thread(served.interceptor._service.ledger.close)
    with closing(sqlite3.connect(tmp_path / "kvfence.db")) as database:
        columns = "key_name, user, requests, prompt_tokens, completion_tokens, cost_micros"
        team, ci = database.execute(f"SELECT {columns} FROM kvfence_usage ORDER BY key_name").fetchall()
    assert (team[:3], ci[:3]) == (("", "", 1), ("ci", "ann", 2))
    assert 200 < ci[3] < 400 < team[3]
    assert [row[5] for row in (team, ci)] == [(row[3] + row[4]) * 1000 for row in (team, ci)]
