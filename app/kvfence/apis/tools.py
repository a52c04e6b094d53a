"""Handles hosted tools, which the provider would run: they are dropped if only offered, and refused if forced."""

from collections.abc import Callable
from typing import Any

from kvfence.apis.content import FieldRef, Json, RequestContent, Slice
from kvfence.apis.omissions import OUTSIDE
from kvfence.apis.shapes import MAX_NAME_CHARS, ListOf, Shape, refuse


class ClientTool(Shape):
    """A tool that the client runs. Outside a `Tools` list a hosted tool cannot be dropped, so it is refused."""

    def __init__(self, shape: Shape, is_hosted: Callable[[Json], bool]) -> None:
        self.shape = shape
        self._is_hosted = is_hosted

    def is_hosted(self, tool: object) -> bool:
        return type(tool) is dict and type(tool.get("type")) is str and self._is_hosted(tool)

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        if self.is_hosted(ref.holder[ref.key]):
            refuse(ref.path, OUTSIDE)
        self.shape.visit(ref, content)

    def schema(self) -> Json:
        return self.shape.schema()


class Tools(ListOf):
    item: ClientTool

    def visit_items(self, items: list[Any], ref: FieldRef, content: RequestContent) -> None:
        kept: list[Any] = []
        for index, tool in enumerate(items):
            if type(tool) is Slice:
                content.slices.append(tool)
                kept.append(tool)
            elif self.item.is_hosted(tool):
                content.hosted_tools.append(tool)
                content.add_dropped(f"{ref.pattern}[].type={tool['type'][:MAX_NAME_CHARS]}")
            else:
                self.item.visit(FieldRef(items, index, ref), content)
                kept.append(items[index])
        ref.holder[ref.key] = kept


def settle_tool_choice(body: Json, hosted: list[Json]) -> None:
    """Fits `tool_choice` to the tools that are left once the hosted ones have gone."""
    if "tools" not in body:
        return
    given, tools = body.get("tool_choice", {}), body["tools"]
    choice = given if type(given) is dict else {"mode": given}
    none_left = choice.get("tools", tools) == []
    needs_one = choice.get("mode") == "required" or choice.get("type") == "any"
    if (needs_one and none_left) or (_names_one_of(hosted, choice) and not _names_one_of(tools, choice)):
        refuse("tool_choice", f"it forces a hosted tool, and {OUTSIDE}")
    if not tools:
        # Engines refuse an empty list of tools, and a choice among none.
        del body["tools"]
        body.pop("tool_choice", None)
    elif none_left:
        body["tool_choice"] = "none"


def _names_one_of(tools: list[Json], choice: Json) -> bool:
    field = "name" if "name" in choice else "type"
    return field in choice and any(tool.get(field) == choice[field] for tool in tools)
