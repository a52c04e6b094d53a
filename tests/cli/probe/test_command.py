import asyncio
import json
import socket

import pytest
import typer
from starlette.responses import HTMLResponse, JSONResponse
from typer.testing import CliRunner

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.probe.command import CheckName, probe
from kvfence.server.listener import listening
from tests.cli.probe.rival import Rival
from tests.support.gateway import ANY_PORT, key_of

KEYS = {"KVFENCE_PROBE_KEY": "secret-one", "KVFENCE_PROBE_OTHER_KEY": "secret-two"}


async def run(url, *args, env=None):
    app = typer.Typer()
    app.command()(probe)
    args = ["--url", url, "--trials", "2", "--prompt-tokens", "100", *map(str, args)]
    return await asyncio.to_thread(CliRunner().invoke, app, args, env=env)


async def refusal(url, *args, env=None):
    result = await run(url, *args, env=env)
    assert result.exit_code == 2
    [line] = result.stderr.splitlines()
    return line


async def test_a_leak_is_reported_three_ways_with_no_key_and_no_markup(tmp_path):
    rival = Rival(shared_prefixes=True, model="<script>[/bold] secret-one \x1b[2J")
    async with listening(rival, ANY_PORT) as url:
        result = await run(url + "/v1/", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html", env=KEYS)
    data, page = (tmp_path / "r.json").read_text(), (tmp_path / "r.html").read_text()
    assert (result.exit_code, json.loads(data)["verdict"]) == (1, "leak")
    assert len(json.loads(data)["timings"]["other_key"]) == 2
    assert result.stdout.startswith("The probe sends up to 521 requests")
    assert result.stderr.splitlines()[-1] == "Probing: 521 of 521"
    assert ("&lt;script&gt;" in page, "<script" in page, page.count("<circle")) == (True, False, 6)
    for text in ("secret-", "\x1b[2J"):
        assert text not in result.output + data + page


@pytest.mark.parametrize("name", CheckName)
async def test_only_makes_the_named_check(name, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps({"messages": [{"role": "system", "content": "Be brief and kind."}]}))
    files = ["--prefix", tmp_path / "p.json", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    async with listening(Rival(), ANY_PORT) as url:
        await run(url, "--only", name, *files, env=KEYS)
    assert [check["name"] for check in json.loads((tmp_path / "r.json").read_text())["checks"]] == [name]
    assert f"<dt>{name}" in (tmp_path / "r.html").read_text()


async def test_only_repeats_and_sends_nothing_for_the_other_checks():
    rival = Rival()
    async with listening(rival, ANY_PORT) as url:
        result = await run(url, "--only", "prefix_tokens", "--only", "reworded_response", env=KEYS)
        assert (await run(url, "--only", "absent", env=KEYS)).exit_code == 2
    assert result.stdout.startswith("The probe sends up to 28 requests")
    assert rival.calls == 28


async def test_too_few_trials_exit_3():
    async with listening(Rival(), ANY_PORT) as url:
        assert (await run(url, env=KEYS)).exit_code == 3


async def test_an_unreachable_url_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert (await refusal(url)).startswith(f"Cannot reach {url}")


async def test_bad_arguments_are_named(gateway, tmp_path):
    assert "refused --other-key" in await refusal(gateway.url, "--key", key_of("a"), "--other-key", "wrong")
    assert "wants a key" in await refusal(gateway.url)
    assert "Give both" in await refusal(gateway.url, "--key", key_of("a"))
    assert "cannot carry" in await refusal(gateway.url, "--key", "é", "--other-key", "b")
    assert "cannot be written" in await refusal(gateway.url, "--html", tmp_path / "absent" / "r.html")
    assert "--url must be" in await refusal("not a url")


async def test_an_unknown_model_is_named():
    async with listening(SimulatedEngine(), ANY_PORT) as url:
        assert "refused the model 'absent'" in await refusal(url, "--model", "absent")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (HTMLResponse("<p>Welcome"), "did not send a completion"),
        (JSONResponse({"error": {"message": "Bad key\nsecret-one"}}, 401), "Bad key [key]"),
        (JSONResponse({}, 429, {"retry-after": "86400"}), "keeps limiting --key"),
    ],
)
async def test_odd_replies_are_explained(reply, cause):
    async with listening(reply, ANY_PORT) as url:
        assert cause in await refusal(url, "--model", "m", env=KEYS)
