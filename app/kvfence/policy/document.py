"""Parses the files, and merges them into one tree of plain data that remembers where each part was written.

Scalars stay text, and the models decide what they mean: YAML's own typing would make a tenant named `no` false.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

from kvfence.errors import ConfigError
from kvfence.policy.files import PolicyFile

_MERGE = "tag:yaml.org,2002:merge"

KeyPath = tuple[str | int, ...]
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 2_000_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Mistake(NamedTuple):
    place: Place
    path: KeyPath
    advice: str


class _Mapping(dict[str, Any]):
    def __init__(self) -> None:
        self.places: dict[str | int, Place] = {}

    def put(self, key: str, value: object, place: Place) -> None:
        self[key] = value
        self.places[key] = place


class _List(list[Any]):
    def __init__(self) -> None:
        self.places: dict[str | int, Place] = {}

    def add(self, value: object, place: Place) -> None:
        self.places[len(self)] = place
        self.append(value)


class Document:
    def __init__(self, files: Iterable[PolicyFile]) -> None:
        self.data = _Mapping()
        self.mistakes: list[Mistake] = []
        for file in files:
            self._file = str(file.path)
            for root in parse(file):
                self._add_document(root)

    def locate(self, path: KeyPath) -> tuple[Place, KeyPath]:
        """Finds the longest prefix of the path that the files contain, and returns its location and the prefix."""
        value: Any = self.data
        place, depth = Place(self._file, 1), 0
        while depth < len(path) and path[depth] in getattr(value, "places", ()):
            place, value = value.places[path[depth]], value[path[depth]]
            depth += 1
        return place, path[:depth]

    def _add_document(self, root: yaml.Node) -> None:
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{self._place(root)}: is not a policy; start with a section such as `tenants:`.")
        sections = self._convert(root, ())
        for name, section in sections.items():
            # As in a Compose file, an `x-` key is a place to keep anchors.
            if section is not None and not name.startswith("x-"):
                self._add_section(name, section, sections.places[name])

    def _add_section(self, name: str, section: object, place: Place) -> None:
        known = self.data.get(name)
        if isinstance(known, _Mapping) and isinstance(section, _Mapping):
            for key, entry in section.items():
                self._put_once(known, (name,), key, entry, section.places[key])
        elif isinstance(known, _List) and isinstance(section, _List):
            for index, item in enumerate(section):
                known.add(item, section.places[index])
        elif known != section:
            self._put_once(self.data, (), name, section, place)

    def _put_once(self, mapping: _Mapping, path: KeyPath, key: str, value: object, place: Place) -> None:
        if key in mapping:
            advice = f"is a duplicate of the one at {mapping.places[key]}; merge the two, or remove one"
            self.mistakes.append(Mistake(place, (*path, key), advice))
        else:
            mapping.put(key, value, place)

    def _convert(self, node: yaml.Node, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            raise ConfigError(f"{self._place(node)}: an alias holds itself, or nests too deeply; write the values out.")
        if node.tag.startswith("!"):
            self.mistakes.append(Mistake(self._place(node), path, "has a `!` tag, which means nothing here; remove it"))
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            items = _List()
            for index, item in enumerate(node.value):
                items.add(self._convert(item, (*path, index)), self._place(item))
            return items
        return None if is_null(node) else node.value

    def _convert_mapping(self, node: yaml.MappingNode, path: KeyPath) -> _Mapping:
        mapping = _Mapping()
        merges = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{self._place(key)}: a key must be a plain name; is this a template's `{{{{ }}}}`?")
            converted = self._convert(value, (*path, key.value))
            if key.tag == _MERGE:
                merges += [(each, key) for each in (converted if isinstance(converted, list) else [converted])]
            else:
                self._put_once(mapping, path, key.value, converted, self._place(key))
        for base, key in merges:
            if not isinstance(base, _Mapping):
                raise ConfigError(f"{self._place(key)}: `<<` takes the alias of a mapping, as in `<<: *defaults`.")
            for name in [name for name in base if name not in mapping]:
                mapping.put(name, base[name], base.places[name])
        return mapping

    def _place(self, node: yaml.Node) -> Place:
        return Place(self._file, node.start_mark.line + 1)


def parse(file: PolicyFile) -> list[yaml.Node]:
    """The root of each document that is not empty."""
    try:
        _require_bounded(file)
        return [root for root in yaml.compose_all(file.text, _LOADER) if not is_null(root)]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe(error, file)) from None
    except yaml.reader.ReaderError as error:
        character = int(error.character)
        line = file.text.count("\n", 0, file.text.find(chr(character))) + 1
        raise ConfigError(
            f"{file.path}:{line}: holds the control character U+{character:04X}; remove it, and save the file as UTF-8."
        ) from None


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _require_bounded(file: PolicyFile) -> None:
    """Limits depth and alias expansion, since the C composer recurses freely and aliases can expand to billions."""
    aliased = 0
    unclosed: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for values, event in enumerate(yaml.parse(file.text, _LOADER)):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values + aliased))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = values + aliased - start
        elif isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 0)
        if len(unclosed) > MAX_DEPTH or aliased > MAX_ALIASED_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(
                f"{file.path}:{line}: nests deeper than {MAX_DEPTH} levels, or its aliases expand "
                f"to over {MAX_ALIASED_VALUES:,} values; check the brackets and aliases here."
            )


def _describe(error: yaml.MarkedYAMLError, file: PolicyFile) -> str:
    """Describes a syntax error without PyYAML's excerpt of the line, which may hold a secret."""
    line = error.problem_mark.line if error.problem_mark else 0
    problem = str(error.problem)
    if error.context and error.context_mark:
        problem += f" {error.context} from line {error.context_mark.line + 1}"
    # The parser often stumbles a line after the fault.
    nearby = "\n".join(file.text.splitlines()[max(line - 1, 0) : line + 1])
    if "alias" in problem:
        advice = 'quote a value that starts with *, as in "*", or define the anchor earlier in this file'
    elif "\t" in nearby:
        advice = "indent with spaces, not tabs"
    elif "\xa0" in nearby:
        advice = "replace the no-break spaces on this line or the one above with plain ones"
    elif "```" in nearby:
        advice = "remove the Markdown fence"
    else:
        advice = "check the indentation, quotes and brackets here, and that a space follows each colon"
    return f"{file.path}:{line + 1}: is not valid YAML ({problem}); {advice}."
