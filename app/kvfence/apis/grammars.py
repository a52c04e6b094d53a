"""Which requests make an engine compile a grammar from the client's text."""

from kvfence.apis.base import Api
from kvfence.apis.content import Json

_ENGINE_FIELDS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("regex", "ebnf", "json_schema", "grammar"),  # `extra_fields` may admit these for other engines.
)
_GRAMMAR_FIELDS = (
    *("model", "response_format", "text", "output_config", "output_format", "tools", "tool_choice", "functions"),
    *("function_call", "parallel_tool_calls", "chat_template_kwargs", "reasoning", "reasoning_effort"),
    *("include_reasoning", *_ENGINE_FIELDS),
)


def grammar_request(api: Api, body: Json, has_schema: bool) -> Json | None:
    if has_schema or not body.keys().isdisjoint(_ENGINE_FIELDS) or _constrains_tools(body):
        return {**{name: body[name] for name in _GRAMMAR_FIELDS if name in body}, **api.smallest_request("a")}
    return None


def _constrains_tools(body: Json) -> bool:
    """Whether tool calls are held to a schema: a call is forced, a tool is strict, or parallel calls are off."""
    choice = body.get("tool_choice", "auto")
    mode = choice.get("type", "function") if type(choice) is dict else choice
    if mode == "none" or not body.get("tools"):
        return False
    is_single = body.get("parallel_tool_calls") is False or (
        type(choice) is dict and choice.get("disable_parallel_tool_use")
    )
    return (
        mode != "auto" or bool(is_single) or any(shapes_grammar(tool) for tool in body["tools"] if type(tool) is dict)
    )


def shapes_grammar(item: Json) -> bool:
    """Whether a tool is strict, or a turn adds a tool. Neither becomes a `Slice`, so slices need not be looked into."""
    if item.get("strict") or item.get("format"):
        return True
    function, tools, content = item.get("function"), item.get("tools"), item.get("content")
    if type(function) is dict and shapes_grammar(function):
        return True
    if type(tools) is list and any(shapes_grammar(tool) for tool in tools if type(tool) is dict):
        return True
    return type(content) is list and any(type(one) is dict and one.get("type") == "tool_addition" for one in content)
