"""Parses a file into YAML nodes, which know where they stand in the text."""

import yaml

from kvfence.errors import ConfigError
from kvfence.policy.files import PolicyFile

MAX_DEPTH = 32
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse(file: PolicyFile) -> list[yaml.Node]:
    """The root of each document that is not empty."""
    try:
        _require_shallow(file)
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


def _require_shallow(file: PolicyFile) -> None:
    """The C composer recurses without a limit, so deep nesting would end the process."""
    depth = 0
    for event in yaml.parse(file.text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.CollectionStartEvent) and (depth := depth + 1) > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(f"{file.path}:{line}: nests deeper than {MAX_DEPTH} levels; check the brackets.")


def _describe(error: yaml.MarkedYAMLError, file: PolicyFile) -> str:
    """Leaves out PyYAML's excerpt of the line, which may hold a secret."""
    line = error.problem_mark.line if error.problem_mark else 0
    text = "".join(file.text.splitlines()[line : line + 1])
    indent = text[: len(text) - len(text.lstrip())]
    context = (
        f" {error.context} from line {error.context_mark.line + 1}" if error.context and error.context_mark else ""
    )
    if "\t" in indent:
        advice = "indent with spaces, not tabs"
    elif indent.strip(" "):
        advice = "indent with plain spaces, not no-break ones"
    elif "alias" in f"{error.context} {error.problem}":
        advice = 'quote a value that starts with *, as in "*", or define the anchor earlier in this file'
    else:
        advice = "check the indentation, quotes and brackets here, and that a space follows each colon"
    return f"{file.path}:{line + 1}: is not valid YAML ({error.problem}{context}); {advice}."
