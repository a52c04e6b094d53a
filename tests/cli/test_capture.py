import asyncio
import gzip
import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
import yaml

from kvfence.apis.call import parse_call
from kvfence.apis.registry import APIS
from kvfence.cli.capture import review
from kvfence.cli.capture.command import capture
from kvfence.cli.capture.opening import Opening, opening_of
from kvfence.cli.capture.recorder import MAX_BODY_BYTES, Recorder
from kvfence.errors import ConfigError
from kvfence.policy.files import read_files
from kvfence.policy.loader import load_policy
from kvfence.server.compression import zstd
from kvfence.server.listener import listening
from tests.support.gateway import ANY_PORT, CHAT

MESSAGES, RESPONSES, COMPLETIONS = "/v1/messages", "/v1/responses", "/v1/completions"
SYSTEM, HELLO = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
ASKED = {"role": "user", "content": "PRIVATE"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"function": {"parameters": {"z": 1, "a": 2}, "name": "read"}, "type": "function"}
MAIN = {"model": "big", "messages": [SYSTEM, ASKED], "tools": [TOOL]}
NAMING = dict.fromkeys(["user", "safety_identifier", "cache_salt", "prompt_cache_key", "own_field"], "PRIVATE")


@pytest.fixture
def recorder():
    return Recorder(model=None, settle=None)


@pytest.fixture
async def url(recorder):
    async with listening(recorder, ANY_PORT) as url:
        yield url


@pytest.fixture
async def http(url):
    async with httpx.AsyncClient(base_url=url) as client:
        yield client


def kept(route, **request):
    body = opening_of(APIS[route], {"model": "m", **NAMING, "metadata": {"user_id": "PRIVATE"}, **request}).body
    assert "PRIVATE" not in json.dumps(body)
    parse_call(APIS[route], json.dumps(body).encode())
    return body


def test_chat_keeps_leading_system_turns_and_what_renders_in_the_clients_own_order():
    rendered = {"tools": [TOOL], "tool_choice": "auto", "reasoning_effort": "low", "chat_template_kwargs": {"a": True}}
    leading = [SYSTEM, {"role": "developer", "content": "Be kind."}]
    later = [{"role": "user", "content": [IMAGE]}, {"role": "system", "content": "PRIVATE"}]
    body = kept(CHAT, messages=leading + later, documents=[{"text": "PRIVATE"}], stream=True, seed=1, **rendered)
    assert body == {"model": "m", **rendered, "max_tokens": 1, "messages": [*leading, HELLO]}
    assert json.dumps(body["tools"]) == json.dumps([TOOL])


def test_responses_loses_ids_and_hosted_tools():
    own, hosted = {"type": "function", "name": "read"}, {"type": "mcp", "authorization": "PRIVATE"}
    more = {"type": "additional_tools", "role": "developer"}
    turns = [SYSTEM | {"id": "PRIVATE"}, more | {"tools": [hosted, own]}, ASKED]
    body = kept(RESPONSES, instructions="Code.", input=turns, tools=[hosted, own], previous_response_id="PRIVATE")
    assert (body["instructions"], body["tools"]) == ("Code.", [own])
    assert body["input"] == [SYSTEM, more | {"tools": [own]}, HELLO]
    assert kept(RESPONSES, instructions="Code.", input="PRIVATE")["input"] == [HELLO]


def test_messages_loses_the_block_that_identifies_the_request():
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: PRIVATE", "Code.")]
    body = kept(MESSAGES, system=system, messages=[ASKED], thinking={"type": "adaptive"}, max_tokens=99)
    assert (body["system"], body["thinking"], body["messages"]) == (system[1:], {"type": "adaptive"}, [HELLO])


@pytest.mark.parametrize("prompt", ["Translate: ", ["Translate: PRIVATE", "Translate: more"]])
def test_a_completion_keeps_its_prompt_or_what_a_batch_has_in_common(prompt):
    body = kept(COMPLETIONS, prompt=prompt, suffix="PRIVATE")
    assert body["prompt"] == "Translate: "
    assert "its whole prompt is kept" in review.describe(Opening(COMPLETIONS, body), {})


@pytest.mark.parametrize("stream", [False, True])
async def test_the_official_sdks_get_a_finished_answer(url, recorder, stream):
    async def last(reply):
        return [event async for event in await reply][-1] if stream else await reply

    common = {"model": "m", "stream": stream}
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="k") as client:
        chat = await last(client.chat.completions.create(messages=[SYSTEM, ASKED], **common))
        text = await last(client.completions.create(prompt="Once", **common))
        response = await last(client.responses.create(instructions="Code.", input="Hi", **common))
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k") as client:
        message = await last(client.messages.create(system="Code. " * 99, messages=[ASKED], max_tokens=9, **common))
    assert [reply.choices[0].finish_reason for reply in (chat, text)] == ["stop", "stop"]
    assert (response.response if stream else response).status == "completed"
    assert (message.type, recorder.opening.route) == ("message_stop" if stream else "message", MESSAGES)


async def test_side_requests_are_answered_and_not_kept(http, recorder):
    warm_up = MAIN | {"messages": [SYSTEM, {"role": "user", "content": [{"type": "text", "text": "Warmup"}]}]}
    replies = [
        await http.head("/"),
        await http.get("/v1/models"),
        await http.post(MESSAGES + "/count_tokens?beta=true", json={"system": "Code.", "messages": [ASKED]}),
        await http.post(CHAT, json={"model": "small", "messages": [ASKED]}),
        await http.post(CHAT, json=MAIN | {"max_tokens": 1}),
        await http.post(CHAT, json=warm_up),
        await http.post("/chat/completions", json=MAIN),
        await http.post(CHAT, json=MAIN, headers={"origin": "https://example.com"}),
    ]
    assert ([reply.status_code for reply in replies], recorder.opening) == ([200] * 6 + [404, 403], None)
    title = {"model": "small", "messages": [{"role": "system", "content": "Write a title. " * 99}, ASKED]}
    for body in (title, MAIN, title):
        await http.post(CHAT, json=body)
    assert (recorder.opening.body["model"], recorder.fault) == ("big", None)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
async def test_a_compressed_body_is_read_within_the_limit(http, recorder, encoding, compress):
    for raw, status in ((json.dumps(MAIN).encode(), 200), (b" " * (MAX_BODY_BYTES + 1), 413)):
        reply = await http.post(CHAT, content=compress(raw), headers={"content-encoding": encoding})
        assert reply.status_code == status
    assert recorder.opening.body["tools"] == [TOOL]


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        (CHAT, MAIN | {"messages": [{"role": "system", "content": [IMAGE]}, ASKED]}, "media_refused"),
        (CHAT, MAIN | {"tools": 3}, "invalid_value"),
        (CHAT, [], "invalid_json"),
        (CHAT, {"model": " " * MAX_BODY_BYTES}, "body_too_large"),
        (COMPLETIONS, {"model": "m", "prompt": [1, 2]}, "invalid_value"),
    ],
)
async def test_what_cannot_be_published_is_refused(http, recorder, route, body, code):
    assert (await http.post(route, json=body)).json()["error"]["code"] == code
    assert (recorder.fault.code, recorder.opening) == (code, None)


def test_local_and_private_lines_are_pointed_out_and_no_control_code_is_printed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/srv/people/x")
    monkeypatch.setenv("LOGNAME", "marguerite")
    lines = {
        "a home folder": "Notes are in /srv/people/x/notes.",
        "the working directory": f"You are in {Path.cwd()}.",
        "a local path": "Skills are in `/data/other/skills`.",
        "your user name": "You help marguerite.",
        "today's date": f"It is {datetime.now(UTC):%a %b %d %Y}.",
        "something like a key": "Use sk-" + "a1" * 12,
    }
    signs = review.local_signs()
    text = "\n".join([*lines.values(), "Keep the token count low.\x1b[2J\u202e\r"])
    shown = review.describe(Opening(MESSAGES, {"system": text, "tools": [{"\x9b": "\x07"}]}), signs)
    found = re.findall(r"(?m)^  system, line \d, has (.*?): ", shown)
    assert [meaning in said for meaning, said in zip(lines, found, strict=True)] == [True] * len(lines)
    assert (shown.replace("\n", "").isprintable(), r"low.\x1b[2J\u202e\r" in shown) == (True, True)


async def captured(policy, *flags, bodies=()):
    command = ["-m", "kvfence", "prefix", "capture", "mine", "--policy", policy, "--settle", "0", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, *command, **pipes)
    url = re.search(r"http://127\.0\.0\.1:\d+", (await process.stderr.readline()).decode())[0]
    async with httpx.AsyncClient(base_url=url, headers={"authorization": "Bearer PRIVATE"}) as http:
        for body in bodies:
            assert (await http.post(CHAT, json=body)).status_code == 200
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def test_the_command_writes_a_file_that_is_no_policy_and_prints_its_entry(tmp_path):
    policy, file = tmp_path / "policy.yaml", tmp_path / "prefixes/mine.json"
    policy.write_text("tenants: {}\n")
    status, out, err = await captured(tmp_path, "--model", "big", bodies=[MAIN | {"model": "small"}, MAIN])
    entry = {"route": CHAT, "request": "prefixes/mine.json"}
    assert (status, yaml.safe_load(out)) == (0, {"public_prefixes": {"mine": entry}})
    assert json.loads(file.read_text()) == MAIN | {"messages": [SYSTEM, HELLO], "max_tokens": 1}
    assert ("Be brief." in err, "PRIVATE" in err) == (True, False)
    assert [(one.path, one.text) for one in read_files(tmp_path)] == [(policy, "tenants: {}\n")]

    with pytest.raises(ConfigError, match="add --force"):
        capture("mine", policy)
    status, _, err = await captured(policy, "--force", "--wait", "1")
    assert (status, "No request" in err, json.loads(file.read_text())["model"]) == (1, True, "big")
    await captured(policy, "--force", bodies=[MAIN | {"model": "new"}])
    assert json.loads(file.read_text())["model"] == "new"
    policy.write_text(out)
    assert load_policy(policy).public_prefixes["mine"].body == json.loads(file.read_text())


@pytest.mark.parametrize(("name", "folder", "cause"), [("../up", ".", "NAME must be"), ("mine", "absent", "no such")])
def test_a_bad_name_or_policy_is_refused_before_listening(name, folder, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        capture(name, tmp_path / folder)
