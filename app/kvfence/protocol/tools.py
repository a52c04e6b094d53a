"""Tools that the engine's side would run. One that is only offered is left out, and one that is forced is refused."""

from collections.abc import Callable

from kvfence.protocol.omissions import OUTSIDE
from kvfence.protocol.reading import Json, Reading, Spot
from kvfence.protocol.shapes import MAX_NAME_CHARS, ListOf, Shape, refuse


class ClientTool(Shape):
    """A tool that the client runs. Where it stands alone, a hosted one cannot be left out, and is refused."""

    def __init__(self, shape: Shape, is_hosted: Callable[[Json], bool]) -> None:
        self.shape = shape
        self._is_hosted = is_hosted

    def is_hosted(self, tool: object) -> bool:
        return type(tool) is dict and type(tool.get("type")) is str and self._is_hosted(tool)

    def visit(self, spot: Spot, reading: Reading) -> None:
        if self.is_hosted(spot.holder[spot.key]):
            refuse(spot.path, OUTSIDE)
        self.shape.visit(spot, reading)

    def schema(self) -> Json:
        return self.shape.schema()


class Tools(ListOf):
    item: ClientTool

    def visit_items(self, items: list[Json], spot: Spot, reading: Reading) -> None:
        kept = []
        for index, tool in enumerate(items):
            if self.item.is_hosted(tool):
                reading.hosted_tools.append(tool)
                reading.note_dropped(f"{spot.pattern}[].type={tool['type'][:MAX_NAME_CHARS]}")
            else:
                self.item.visit(Spot(items, index, spot), reading)
                kept.append(items[index])
        spot.holder[spot.key] = kept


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
