"""Which requests make an engine compile a grammar from the client's text."""

from kvfence.protocol.api import Api
from kvfence.protocol.reading import Json

_ENGINES_OWN = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("regex", "ebnf", "json_schema", "grammar"),  # Those that `extra_fields` may admit for other engines.
)
_SHAPING = (
    *("model", "response_format", "text", "output_config", "output_format", "tools", "tool_choice", "functions"),
    *("function_call", "parallel_tool_calls", "chat_template_kwargs", "reasoning", "reasoning_effort"),
    *("include_reasoning", *_ENGINES_OWN),
)
"""The fields that a grammar is built from."""


def grammar_request(api: Api, body: Json, has_schema: bool) -> Json | None:
    if has_schema or not body.keys().isdisjoint(_ENGINES_OWN) or _constrains_tools(body):
        return {**{name: body[name] for name in _SHAPING if name in body}, **api.smallest_request("a")}
    return None


def _constrains_tools(body: Json) -> bool:
    """A call that is forced is held to its tool's schema, as is one to a strict tool, or one that must be alone."""
    choice = body.get("tool_choice", "auto")
    mode = choice.get("type", "function") if type(choice) is dict else choice
    if mode == "none" or not body.get("tools"):
        return False
    tools = [inner for tool in body["tools"] for inner in (tool, tool.get("function", {}), *tool.get("tools", ()))]
    is_single = body.get("parallel_tool_calls") is False or (
        type(choice) is dict and choice.get("disable_parallel_tool_use")
    )
    return mode != "auto" or bool(is_single) or any(tool.get("strict") or tool.get("format") for tool in tools)
