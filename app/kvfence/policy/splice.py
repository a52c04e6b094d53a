"""Adds to and removes from a list in YAML text, leaving every other character as it was."""

import json
import re
from collections.abc import Sequence

import yaml

_PLAIN = re.compile(r"(?!(?:null|true|false|yes|no|on|off|y|n)$)[a-z_][\w.-]*", re.IGNORECASE)
_REST_OF_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)?")
_COMMA = re.compile(r"(?:\s|#[^\r\n]*+)*+(,[ \t]*)")

YamlEntry = tuple[yaml.Node, yaml.Node]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def entry_of(node: yaml.Node | None, name: str) -> YamlEntry | None:
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    return next((entry for entry in entries if entry[0].value == name), None)


def node_at(root: yaml.Node, path: Sequence[str]) -> yaml.Node | None:
    node: yaml.Node | None = root
    for name in path:
        entry = entry_of(node, name)
        node = entry[1] if entry else None
    return node


def append(text: str, mapping: yaml.Node | None, path: Sequence[str], item: str) -> str:
    """Appends an item, in flow style, to the list at `path`, and creates whatever is missing on the way there."""
    if mapping is None:
        return _insert_lines(text, len(text), _block(path, item, 0, 2))
    entry = entry_of(mapping, path[0])
    if entry is None:
        if _is_flow(mapping):
            return _append_flow(text, mapping, f"{quoted(path[0])}: {_flow(path[1:], item)}")
        column = mapping.value[0][0].start_mark.column
        return _insert_lines(text, _content_end(mapping), _block(path, item, column, _indent_step(text)))
    key, value = entry
    if isinstance(value, yaml.MappingNode):
        return append(text, value, path[1:], item)
    if isinstance(value, yaml.SequenceNode):
        return _append_item(text, value, item)
    start, end = _span(value)
    if value.tag != "tag:yaml.org,2002:null":
        return f"{text[:start]}[{text[start:end]}, {item}]{text[end:]}"
    if _is_flow(mapping):
        return text[:start] + " " * (text[start - 1] == ":") + _flow(path[1:], item) + text[end:]
    step = _indent_step(text)
    lines = _block(path[1:], item, key.start_mark.column + step, step)
    return _insert_lines(text[:start].rstrip(" ") + text[end:], key.end_mark.index, lines)


def prepend(text: str, mapping: yaml.Node, pair: str) -> str:
    """Puts `name: value` before the first entry of a mapping that is not empty."""
    first = mapping.value[0][0].start_mark
    separator = ", " if _is_flow(mapping) else _newline_of(text) + " " * first.column
    return f"{text[: first.index]}{pair}{separator}{text[first.index :]}"


def remove(text: str, node: yaml.Node, index: int) -> str:
    """Removes an item of a list. In block style its lines go, with any comment on them."""
    if not isinstance(node, yaml.SequenceNode):
        start, end = _span(node)
        return f"{text[:start]}[]{text[end:]}"
    start, end = node.value[index].start_mark.index, _content_end(node.value[index])
    if not node.flow_style:
        return text[: _line_start(text, text.rfind("-", 0, start))] + text[_line_end(text, end) :]
    if comma := _COMMA.match(text, end):
        return _cut(text[: comma.start(1)] + text[comma.end(1) :], start, end)
    text = _cut(text, start, end)
    comma = _COMMA.match(text, node.value[index - 1].end_mark.index) if index else None
    if comma is None:
        return text
    # The spaces stay where they set off a comment.
    return text[: comma.start(1)] + text[comma.end(1) if comma.end(1) == start else comma.start(1) + 1 :]


def _append_item(text: str, sequence: yaml.SequenceNode, item: str) -> str:
    if sequence.flow_style:
        return _append_flow(text, sequence, item)
    dash = text.rfind("-", 0, sequence.value[0].start_mark.index)
    return _insert_lines(text, _content_end(sequence), [" " * (dash - _line_start(text, dash)) + f"- {item}"])


def _append_flow(text: str, collection: yaml.Node, item: str) -> str:
    if not collection.value:
        closing = collection.end_mark.index - 1
        return text[:closing] + item + text[closing:]
    end = max(_content_end(child) for child in _children(collection))
    return f"{text[:end]}, {item}{text[end:]}"


def _flow(path: Sequence[str], item: str) -> str:
    return f"{{{quoted(path[0])}: {_flow(path[1:], item)}}}" if path else f"[{item}]"


def _block(path: Sequence[str], item: str, column: int, step: int) -> list[str]:
    lines = [f"{name if _PLAIN.fullmatch(name) else quoted(name)}:" for name in path] + [f"- {item}"]
    return [" " * (column + depth * step) + line for depth, line in enumerate(lines)]


def _insert_lines(text: str, after: int, lines: list[str]) -> str:
    newline = _newline_of(text)
    position = _line_end(text, after)
    unfinished = position > 0 and text[position - 1] not in "\r\n"
    return text[:position] + newline * unfinished + "".join(line + newline for line in lines) + text[position:]


def _newline_of(text: str) -> str:
    return found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"


def _cut(text: str, start: int, end: int) -> str:
    """Removes a span, or its whole line if nothing else is on that line."""
    first, last = _line_start(text, start), _line_end(text, end)
    if not (text[first:start] + text[end:last]).strip():
        start, end = first, last
    return text[:start] + text[end:]


def _indent_step(text: str) -> int:
    indented = re.search(r"^( +)[^\s#-]", text, re.MULTILINE)
    return len(indented[1]) if indented else 2


def _content_end(node: yaml.Node) -> int:
    """Finds where a node's text ends. A block's end mark lies past trailing comments; an alias has its anchor's."""
    if isinstance(node, yaml.ScalarNode) or _is_flow(node):
        return int(node.end_mark.index)
    return max(_content_end(child) for child in _children(node))


def _children(node: yaml.Node) -> list[yaml.Node]:
    return [part for entry in node.value for part in entry] if isinstance(node, yaml.MappingNode) else list(node.value)


def _is_flow(node: yaml.Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and bool(node.flow_style)


def _span(node: yaml.Node) -> tuple[int, int]:
    return node.start_mark.index, node.end_mark.index


def _line_start(text: str, position: int) -> int:
    return max(text.rfind("\n", 0, position), text.rfind("\r", 0, position)) + 1


def _line_end(text: str, position: int) -> int:
    """Returns the position just past the line break. A `|` or `>` scalar ends there already."""
    rest = _REST_OF_LINE.match(text, position)
    return rest.end() if rest and position > _line_start(text, position) else position
