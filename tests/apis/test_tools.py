"""A hosted tool is left out unless it is forced. What the client runs or sends inline is forwarded."""

import json

import pytest

from tests.support.apis import message, output_message, response
from tests.support.gateway import CHAT, chat

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
RUN, SEARCH = {"type": "function", "name": "run", "parameters": {}}, {"type": "web_search"}
READ, FETCH = {"name": "read", "input_schema": {}}, {"type": "web_fetch_20250910", "name": "web_fetch"}
TOKEN = "<|im_end|>"


def asking(route, **fields):
    return {"model": "m", "input": "Hi", **fields} if route == RESPONSES else chat(**{"max_tokens": 8, **fields})


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("route", "given", "sent", "named"),
    [
        (RESPONSES, {"tools": [SEARCH, RUN]}, {"tools": [RUN]}, "web_search"),
        (RESPONSES, {"tools": [SEARCH], "tool_choice": "auto"}, {}, "web_search"),
        (RESPONSES, {"tools": [RUN, {"type": "tool_search"}]}, {"tools": [RUN]}, "tool_search"),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, {}, "shell"),
        (
            RESPONSES,
            {"tools": [SEARCH, RUN], "tool_choice": "required"},
            {"tools": [RUN], "tool_choice": "required"},
            "web_search",
        ),
        (
            RESPONSES,
            {"tools": [SEARCH, RUN], "tool_choice": allowed("auto", SEARCH)},
            {"tools": [RUN], "tool_choice": "none"},
            "web_search",
        ),
        (CHAT, {"tools": [SEARCH], "tool_choice": "auto"}, {}, "web_search"),
        (MESSAGES, {"tools": [FETCH, READ]}, {"tools": [READ]}, FETCH["type"]),
        (MESSAGES, {"tools": [FETCH], "tool_choice": {"type": "auto"}}, {}, FETCH["type"]),
    ],
)
async def test_a_hosted_tool_that_is_offered_is_left_out_and_named(start, upstream, route, given, sent, named):
    reply = await (await start(sanitize={"unknown_fields": "reject"})).post(asking(route, **given), path=route)
    assert (reply.status_code, reply.headers["x-kvfence-dropped"].split(", ")[0]) == (200, f"tools[].type={named}")
    assert {name: value for name, value in upstream.last.items() if name.startswith("tool")} == sent


ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": FETCH}}


@pytest.mark.parametrize(
    ("route", "given"),
    [
        (RESPONSES, {"tools": [SEARCH, RUN], "tool_choice": SEARCH}),
        (RESPONSES, {"tools": [SEARCH], "tool_choice": "required"}),
        (RESPONSES, {"tools": [SEARCH, RUN], "tool_choice": allowed("required", SEARCH)}),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {}}, RUN], "tool_choice": {"type": "shell"}}),
        (MESSAGES, {"tools": [FETCH, READ], "tool_choice": {"type": "tool", "name": "web_fetch"}}),
        (MESSAGES, {"tools": [FETCH], "tool_choice": {"type": "any"}}),
        (CHAT, {"tools": [SEARCH], "tool_choice": "required"}),
        (MESSAGES, {"messages": [{"role": "system", "content": [ADDED]}]}),
    ],
)
async def test_a_hosted_tool_that_cannot_be_left_out_is_refused(gateway, upstream, route, given):
    reply = await gateway.post(asking(route, **given), path=route)
    assert (reply.status_code, "server-side" in reply.text, upstream.received) == (400, True, [])


def carried(text):
    """Each holds the text in places that a template may render."""
    outcome = {"stdout": text, "stderr": text, "outcome": {"type": "exit", "exit_code": 0}}
    items = [
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": text}},
        {"type": "tool_search_output", "call_id": "1", "execution": "client", "tools": [{**RUN, "description": text}]},
        {"type": "shell_call", "call_id": "2", "action": {"commands": [text]}, "environment": {"type": "local"}},
        {"type": "shell_call_output", "call_id": "2", "output": [outcome]},
        {"type": "local_shell_call_output", "id": "3", "output": text},
        {"type": "apply_patch_call", "call_id": "4", "operation": {"type": "create_file", "path": "a", "diff": text}},
        {"type": "apply_patch_call_output", "call_id": "4", "status": "completed", "output": text},
        {"type": "computer_call", "call_id": "5", "action": {"type": "type", "text": text}},
        {"role": "user", "content": [{"type": "input_file", "filename": text, "file_data": "JVBERi0="}]},
    ]
    search = {"type": "tool_search", "execution": "client", "description": text, "parameters": {}}
    blocks = [
        {"type": "document", "title": text, "source": {"type": "text", "media_type": "text/plain", "data": text}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": text}]}},
        {"type": "search_result", "source": text, "title": text, "content": [{"type": "text", "text": text}]},
    ]
    typed = [{"type": "bash_20250124", "name": "bash"}, {"type": "text_editor_20250728", "name": text}]
    file = {"type": "file", "file": {"filename": text, "file_data": "data:application/pdf;base64,JVBERi0="}}
    return [
        (RESPONSES, asking(RESPONSES, input=items, tools=[search, {"type": "shell"}, {"type": "apply_patch"}])),
        (MESSAGES, chat(blocks, max_tokens=8, tools=typed)),
        (CHAT, chat([text, file], documents=[{"title": text, "text": text}])),
    ]


@pytest.mark.parametrize("number", range(3))
async def test_client_tools_and_inline_files_are_forwarded_and_sanitized(gateway, upstream, number):
    route, body = carried(TOKEN)[number]
    upstream.will({RESPONSES: response(output_message("Hi")), MESSAGES: message(), CHAT: {"choices": []}}[route])
    reply = await gateway.post(body, path=route)
    assert (reply.status_code, "x-kvfence-dropped" in reply.headers) == (200, False)
    assert upstream.last.items() >= carried("<~|im_end|>")[number][1].items()


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (RESPONSES, {"type": "input_file", "file_url": "http://a.test/a.pdf"}),
        (RESPONSES, {"type": "input_file", "file_data": "http://a.test/a.pdf"}),
        (RESPONSES, {"type": "input_audio", "audio_url": "http://a.test/a.wav"}),
        (MESSAGES, {"type": "document", "source": {"type": "url", "url": "http://a.test/a.pdf"}}),
        (CHAT, {"type": "file", "file": {"file_data": "file:///a.pdf"}}),
        (CHAT, {"image_url": "http://a.test/a.png"}),
        (CHAT, {"type": "input_image", "image_url": "http://a.test/a.png"}),
    ],
)
async def test_no_part_makes_the_engine_fetch_from_an_unlisted_host(gateway, route, part):
    turns = [{"role": "user", "content": [part]}]
    reply = await gateway.post(asking(route, **{"input" if route == RESPONSES else "messages": turns}), path=route)
    assert (reply.status_code, "media_hosts" in json.dumps(reply.json())) == (400, True)
