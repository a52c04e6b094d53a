"""A coding agent's requests: a conversation that is sent again whole, sampled and streamed, and grows by a turn."""

import json
import sysconfig
from itertools import count
from pathlib import Path
from types import MappingProxyType

from benchmarks.gateways.canned import LOAD_TAG, MODEL, SERIAL

TOOLS = 30
LATER_TURNS = 5
_RESULT_CHARS, _SYSTEM_CHARS = 3000, 6000
_RULE = "Read a file before you change it, keep each edit small, and run the tests when you are done. "
_SYSTEM = f"{SERIAL} {_RULE * (_SYSTEM_CHARS // len(_RULE))}"
_TASK = f"{LOAD_TAG} {SERIAL} The nightly build fails on an import. Find the cause, and fix it."


def _tools():
    properties = {
        name: {"type": kind, "description": f"The {name} that this call is to work with, as the last call gave it."}
        for name, kind in (("path", "string"), ("offset", "integer"), ("limit", "integer"))
    }
    schema = {"type": "object", "description": SERIAL, "properties": properties, "required": ["path"]}
    return [({"name": f"tool_{n}", "description": f"{SERIAL} {n}. {_RULE * 2}"}, schema) for n in range(TOOLS)]


def library_sources():
    """Yields the path and the text of each module of Python's own library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield path, path.read_text("utf-8")


def _turns():
    """Yields a call's id, what the model said, the call's arguments, and its result: some of Python's own library."""
    numbers = count()
    for path, source in library_sources():
        for at in range(0, len(source), _RESULT_CHARS):
            name = f"{SERIAL}_{next(numbers)}"
            said, arguments = f"Next I will read {path.name} ({name}).", {"path": f"{name}/{path.name}", "offset": at}
            yield f"call_{name}", said, arguments, f"# {name}\n{source[at : at + _RESULT_CHARS]}"


class Chat:
    route = "/v1/chat/completions"
    turns = "messages"
    required = MappingProxyType({})

    def image(self, png):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}

    def opening(self):
        tools = [{"type": "function", "function": {**named, "parameters": schema}} for named, schema in _tools()]
        messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _TASK}]
        return {"tools": tools, "messages": messages}

    def turn(self, call, said, arguments, result):
        function = {"name": "tool_0", "arguments": json.dumps(arguments)}
        calls = [{"id": call, "type": "function", "function": function}]
        return [
            {"role": "assistant", "content": said, "tool_calls": calls},
            {"role": "tool", "tool_call_id": call, "content": result},
        ]


class Responses:
    route = "/v1/responses"
    turns = "input"
    required = MappingProxyType({})

    def image(self, png):
        return {"type": "input_image", "image_url": f"data:image/png;base64,{png}", "detail": "auto"}

    def opening(self):
        tools = [{"type": "function", **named, "parameters": schema} for named, schema in _tools()]
        return {"tools": tools, "instructions": _SYSTEM, "input": [{"role": "user", "content": _TASK}]}

    def turn(self, call, said, arguments, result):
        return [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]},
            {"type": "function_call", "call_id": call, "name": "tool_0", "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": call, "output": result},
        ]


class Messages:
    route = "/v1/messages"
    turns = "messages"
    required = MappingProxyType({"max_tokens": 4096})

    def image(self, png):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}}

    def opening(self):
        tools = [{**named, "input_schema": schema} for named, schema in _tools()]
        return {"tools": tools, **self.required, "system": _SYSTEM, "messages": [{"role": "user", "content": _TASK}]}

    def turn(self, call, said, arguments, result):
        use = {"type": "tool_use", "id": call, "name": "tool_0", "input": arguments}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]},
        ]


APIS = {"chat": Chat(), "Responses": Responses(), "Messages": Messages()}


def requests_of(api, size):
    """Returns the bodies of a conversation's last few requests, the last of which has about `size` bytes.

    Every text holds `SERIAL`, so that nothing of a first request has been sent before.
    """
    opening = {"model": MODEL, "stream": True, "temperature": 0.7, **api.opening()}
    turns, total = [], len(_compact(opening))
    for parts in _turns():
        turns.append(api.turn(*parts))
        if (total := total + len(_compact(turns[-1]))) >= size:
            break
    else:
        raise SystemExit(f"This Python's library has too little source for a conversation of {size} bytes.")
    lengths = range(len(turns) - LATER_TURNS, len(turns) + 1)
    return [_compact({**opening, api.turns: sum(turns[:length], opening[api.turns])}) for length in lengths]


def _compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
